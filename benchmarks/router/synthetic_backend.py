"""A backend with no model, which can stream far faster than a CPU generates.

It writes each chunk separately, at the interval given on the command line. A chunk's text is its timestamp.
"""

import asyncio
import socket
import sys
import time
from collections import deque

import msgspec
import uvloop
from aiohttp import web

from pagetide.protocol.endpoints import SSE_DONE, encode_sse_event
from pagetide.protocol.router import (
    PATH_PREFIX,
    REPORTS_PATH,
    LoadReport,
    ReplicaLoad,
    RoutedRequest,
    encode_frame,
)

_CHUNK = encode_sse_event(
    b'{"id":"cmpl-0123456789abcdef0123456789abcdef","object":"text_completion","created":1800000000,'
    b'"model":"synthetic","choices":[{"index":0,"finish_reason":null,"text":"%.6f","logprobs":null}]}'
)
_USAGE = encode_sse_event(b'{"choices":[],"usage":{"prompt_tokens":%d,"completion_tokens":%d}}')
_REPORT = LoadReport(
    ReplicaLoad(
        num_sequences=0,
        free_sequences=10**6,
        free_tokens=10**9,
        cache_capacity_tokens=10**6,
        fingerprint="synthetic",
    ),
    ("synthetic",),
)


class _Body(msgspec.Struct):
    prompt: list[int]
    max_tokens: int


class SyntheticBackend:
    def __init__(self, chunk_interval: float) -> None:
        self._chunk_interval = chunk_interval
        self._timers: deque[tuple[float, asyncio.Future[None]]] = deque()

    async def run_timers(self) -> None:
        """One timer serves all streams, and preserves their phase offsets."""
        while True:
            now = time.perf_counter()
            while self._timers and self._timers[0][0] <= now:
                self._timers.popleft()[1].set_result(None)
            await asyncio.sleep(0.001)

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        body = await request.read()
        await response.prepare(request)
        while request.path == REPORTS_PATH:
            await response.write(encode_frame(msgspec.msgpack.encode(_REPORT)))
            await asyncio.sleep(0.1)
        if is_routed := request.path.startswith(PATH_PREFIX):
            body = msgspec.msgpack.decode(body, type=RoutedRequest).body
        completion = msgspec.json.decode(body, type=_Body)
        usage = _USAGE % (len(completion.prompt), completion.max_tokens)
        for _ in range(completion.max_tokens - 1):
            chunk = _CHUNK % (now := time.perf_counter())
            await response.write(encode_frame(chunk, b"[0,[12345]]\n") if is_routed else chunk)
            self._timers.append((now + self._chunk_interval, timer := asyncio.Future[None]()))
            await timer
        last = _CHUNK % time.perf_counter() + usage + SSE_DONE
        await response.write_eof(encode_frame(last, status=200) if is_routed else last)
        return response


async def main(chunk_interval: float) -> None:
    backend, listener = SyntheticBackend(chunk_interval), socket.create_server(("127.0.0.1", 0))
    await asyncio.get_running_loop().create_server(
        web.Server(backend.handle_request), sock=listener, backlog=4096
    )
    print(f"Streaming at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    await backend.run_timers()


if __name__ == "__main__":
    uvloop.run(main(float(sys.argv[1])))
