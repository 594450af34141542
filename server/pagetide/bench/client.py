"""The HTTP client. It may share cores with the server, so during a run it records chunks without parsing."""

import asyncio
import gc
import ssl
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from time import perf_counter

import httptools
import httpx
import msgspec
import uvloop

from pagetide.bench.responses import RequestRecord, format_http_error
from pagetide.bench.workloads import LoadPattern, Request
from pagetide.errors import StartupError

_get_tls_context = cache(ssl.create_default_context)


@dataclass(frozen=True)
class Target:
    url: httpx.URL  # up to and including /v1
    model: str = ""
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 600.0  # seconds without data

    def encode_request(self, method: str, path: str, body: bytes = b"") -> bytes:
        lines = [
            f"{method} {self.url.raw_path.decode()}/{path} HTTP/1.1",
            f"Host: {self.url.netloc.decode()}",
            "User-Agent: pagetide-bench",
            "Connection: close",  # A server may close an idle connection just as it is reused.
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
            *([f"Authorization: Bearer {self.api_key}"] if self.api_key else []),
        ]
        return "\r\n".join([*lines, "", ""]).encode() + body


class _ResponseRecorder(asyncio.Protocol):
    """Records a response in the event loop's callback. Waking a task per chunk would double the CPU time."""

    def __init__(self, record: RequestRecord) -> None:
        self.done = asyncio.Event()
        self._record = record
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._record.connection_error = f"The response is not HTTP: {error}"
            self.done.set()

    def on_headers_complete(self) -> None:
        self._record.status = self._parser.get_status_code()

    def on_body(self, chunk: bytes) -> None:
        self._record.chunk_times.append(perf_counter())
        self._record.chunks.append(chunk)

    def on_message_complete(self) -> None:
        if self._record.status >= 200:
            self.done.set()

    def connection_lost(self, error: Exception | None) -> None:
        # A clean close may delimit the body. A truncated stream is detected by its missing usage.
        if not self._record.end_time and not self.done.is_set() and (error or not self._record.status):
            self._record.connection_error = f"The connection was lost: {error or 'no response received'}"
        self.done.set()


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


def fetch_first_model(target: Target) -> str:
    url, record = f"{target.url}/models", RequestRecord(Request((), 0), perf_counter())
    uvloop.run(_send_request(target, target.encode_request("GET", "models"), record))
    body = b"".join(record.chunks)
    if record.connection_error:
        raise StartupError(f"Cannot read {url}. {record.connection_error}.")
    if record.status != 200:
        raise StartupError(
            f"{url} returned {format_http_error(record.status, body)}. Check URL and --api-key."
        )
    try:
        return msgspec.json.decode(body, type=_ModelList).data[0].id
    except ValueError, IndexError:
        raise StartupError(f"{url} lists no models. Check URL, or pass --model.") from None


def send_load(
    target: Target, load: LoadPattern, on_done: Callable[[], object] = lambda: None
) -> list[RequestRecord]:
    gc.freeze()  # Collecting the caller's objects would add to the measured inter-token latency.
    try:
        return uvloop.run(_send_requests(target, load, on_done))
    finally:
        gc.unfreeze()


async def _send_requests(
    target: Target, load: LoadPattern, on_done: Callable[[], object]
) -> list[RequestRecord]:
    records = []
    semaphore = asyncio.Semaphore(load.concurrency or len(load.requests))

    async def send_and_release(raw_request: bytes, record: RequestRecord) -> None:
        await _send_request(target, raw_request, record)
        semaphore.release()
        on_done()

    async with asyncio.TaskGroup() as tasks:
        start = None
        for request in load.requests:
            raw_request = target.encode_request("POST", "completions", _encode_body(target, load, request))
            start = start or perf_counter()
            await semaphore.acquire()
            # Latency is measured from the scheduled time, which avoids coordinated omission.
            scheduled_time = perf_counter() if load.concurrency else start + request.arrival
            await asyncio.sleep(max(0, scheduled_time - perf_counter()))
            records.append(RequestRecord(request, min(scheduled_time, perf_counter())))
            tasks.create_task(send_and_release(raw_request, records[-1]))
    return records


def _encode_body(target: Target, load: LoadPattern, request: Request) -> bytes:
    return msgspec.json.encode(
        {
            "model": target.model,
            "prompt": load.build_prompt(request),
            "max_tokens": request.output_tokens,
            "temperature": load.temperature,
            "top_p": load.top_p,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )


async def _send_request(target: Target, raw_request: bytes, record: RequestRecord) -> None:
    url, loop = target.url, asyncio.get_running_loop()
    tls = _get_tls_context() if url.scheme == "https" else None
    address = url.raw_host.decode(), url.port or (443 if tls else 80)
    try:
        connecting = loop.create_connection(lambda: _ResponseRecorder(record), *address, ssl=tls)
        transport, recorder = await asyncio.wait_for(connecting, target.timeout)
        with closing(transport):
            transport.write(raw_request)
            await _wait_for_response(recorder.done, record, target.timeout)
    except TimeoutError:
        record.connection_error = f"The server sent no data for {target.timeout:g} s (--timeout)"
    except OSError as error:
        record.connection_error = f"The connection failed: {error}"
    record.end_time = perf_counter()


async def _wait_for_response(done: asyncio.Event, record: RequestRecord, idle_timeout: float) -> None:
    deadline = perf_counter() + idle_timeout
    while not done.is_set():
        try:
            await asyncio.wait_for(done.wait(), deadline - perf_counter())
        except TimeoutError:
            if (
                not record.chunk_times
                or (deadline := record.chunk_times[-1] + idle_timeout) <= perf_counter()
            ):
                raise
