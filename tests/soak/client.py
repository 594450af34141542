"""The soak test's client. Each scenario sends one request, and asserts that it was handled correctly."""

import asyncio
import json
import random
import re
import socket
from contextlib import asynccontextmanager, suppress

import aiohttp
import jsonschema

SEND_TIMEOUT = 2
COMPLETIONS_PATH, CHAT_PATH = "/v1/completions", "/v1/chat/completions"
JSON_HEADERS = {"Content-Type": "application/json"}
SEEDED_REQUEST = {
    "prompt": "Once upon a time",
    "max_tokens": 16,
    "seed": 1,
    "temperature": 0.8,
    "priority": 1,
}

_WORDS = ["tide", "page", "river", "stone", "naïve", "海", "🌊", "seven", "because", "\n"]
_SHARED_PREFIX = "You answer questions about the sea, briefly and kindly. " * 4
_SCHEMA = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}},
    "required": ["wet"],
    "additionalProperties": False,
}
_STRUCTURED_OUTPUTS = [
    ({"choice": ["ebb", "flood"]}, lambda text: text in ("ebb", "flood")),
    ({"regex": r"\d{2}:\d{2}"}, lambda text: re.fullmatch(r"\d{2}:\d{2}", text)),
    ({"grammar": 'root ::= "a" [b-d] "e"'}, lambda text: re.fullmatch("a[b-d]e", text)),
    ({"json": _SCHEMA}, lambda text: jsonschema.Draft202012Validator(_SCHEMA).is_valid(json.loads(text))),
]
_INVALID_BODIES = [
    (400, b'{"prompt": "cut sho'),
    (400, b'{"prompt": "\xff"}'),
    (400, b"[" * 10_000),
    (400, {"prompt": [10**9]}),
    (400, {"prompt": "tide " * 5000}),
    (400, {"prompt": "a", "logit_bias": {"999999999": 1}}),
    (400, {"prompt": "a", "stop_token_ids": [-1]}),
    (400, {"prompt": "a", "temperature": -1}),
    (400, {"prompt": "a", "n": 10**6}),
    (400, {"prompt": "a", "best_of": 3}),
    (400, {"prompt": "a", "structured_outputs": {"regex": "("}}),
    (404, {"prompt": "a", "model": "another"}),
]


class QueueFullError(Exception):
    """The server rejected the request with 503, as expected under overload."""


class Client:
    def __init__(self, session: aiohttp.ClientSession, port: int, seed: int, expected_text: str):
        self._session = session
        self._port = port
        self._random = random.Random(seed)
        self._expected_text = expected_text

    def choose_scenario(self):
        weights = {
            self.send_non_streaming: 6,
            self.send_streaming: 6,
            self.send_structured_output: 4,
            self.send_seeded: 2,
            self.abort_non_streaming: 3,
            self.abort_streaming: 3,
            self.delay_reading: 1,
            self.stall_reading: 0.3,
            self.send_invalid: 6,
        }
        return self._random.choices(list(weights), list(weights.values()))[0]

    async def send_non_streaming(self):
        path, body = self._build_request()
        async with self._post(path, body) as response:
            result = await response.json()
        _check_choices(body, result["choices"], result["usage"])
        assert all(choice["logprobs"] for choice in result["choices"]) or "logprobs" not in body, (
            "no logprobs"
        )

    async def send_streaming(self, delay=0):
        path, body = self._build_request()
        async with self._post(
            path, body | {"stream": True, "stream_options": {"include_usage": True}}
        ) as response:
            await asyncio.sleep(delay)
            *events, last = (await response.text()).removesuffix("\n\n").split("\n\n")
        assert last == "data: [DONE]", f"a stream ended with {last}"
        chunks = [json.loads(event.removeprefix("data: ")) for event in events]
        assert "error" not in chunks[-1], f"a stream failed: {chunks[-1]}"
        _check_choices(body, [choice for chunk in chunks for choice in chunk["choices"]], chunks[-1]["usage"])

    async def delay_reading(self):
        await self.send_streaming(delay=2 * SEND_TIMEOUT)

    async def send_structured_output(self):
        structured_output, is_valid = self._random.choice(_STRUCTURED_OUTPUTS)
        path, body = self._build_request()
        body |= {"structured_outputs": structured_output, "max_tokens": 32, "ignore_eos": False}
        async with self._post(path, body) as response:
            result = await response.json()
        for choice in result["choices"]:
            text = choice["message"]["content"] if path == CHAT_PATH else choice["text"]
            assert choice["finish_reason"] == "stop" and is_valid(text), (
                f"{text!r} does not match {structured_output}"
            )

    async def send_seeded(self):
        """A seeded request has the same output under load as on the idle server."""
        async with self._post(COMPLETIONS_PATH, SEEDED_REQUEST) as response:
            text = (await response.json())["choices"][0]["text"]
        assert text == self._expected_text, f"expected {self._expected_text!r}, got {text!r}"

    async def abort_non_streaming(self):
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(self._random.uniform(0, 3)),
                self._post(*self._build_request()) as response,
            ):
                await response.read()

    async def abort_streaming(self):
        path, body = self._build_request()
        async with self._post(path, body | {"stream": True}) as response:
            for _ in range(self._random.randrange(6)):
                await response.content.readany()
            response.close()

    async def stall_reading(self):
        """Requests more than the socket buffers hold, so that the server must close the connection."""
        body = json.dumps({"tokens": [1] * 30_000})
        head = "POST /detokenize HTTP/1.1\r\nHost: soak\r\nContent-Type: application/json\r\n"
        loop = asyncio.get_running_loop()
        with socket.socket() as connection:
            # Small segments keep the kernel's buffers small. With responses of megabytes, allocator noise
            # would exceed the leaks that this test detects.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            connection.setblocking(False)
            await loop.sock_connect(connection, ("127.0.0.1", self._port))
            await loop.sock_sendall(connection, f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            status = await loop.sock_recv(connection, len("HTTP/1.1 200"))
            if status.endswith(b"503"):
                raise QueueFullError
            assert status.endswith(b"200"), f"got {status}"
            await asyncio.sleep(3 * SEND_TIMEOUT)
            with suppress(ConnectionResetError):
                while await loop.sock_recv(
                    connection, 2**20
                ):  # Blocks forever if the server kept the connection.
                    pass

    async def send_invalid(self):
        status, body = self._random.choice(_INVALID_BODIES)
        async with self._post(COMPLETIONS_PATH, body, status) as response:
            assert (await response.json())["error"]["message"], "the error has no message"

    def _build_request(self):
        choose = self._random.choice
        prompt = choose(["", _SHARED_PREFIX]) + " ".join(self._random.choices(_WORDS, k=choose([1, 5, 20])))
        body = {
            "max_tokens": choose([1, 4, 12, 32]),
            "n": choose([1, 1, 1, 3]),
            "priority": choose([0, 1, 1, 2]),
            "ignore_eos": choose([False, True]),
            **choose([{}, {"temperature": 0}, {"top_p": 0.9, "frequency_penalty": 1}, {"cache_salt": "s"}]),
        }
        if choose([False, True]):
            logprob_fields = choose([{}, {"logprobs": True, "top_logprobs": 3}])
            return CHAT_PATH, body | logprob_fields | {"messages": [{"role": "user", "content": prompt}]}
        return COMPLETIONS_PATH, body | choose([{}, {"logprobs": 2}, {"prompt_logprobs": 1}]) | {
            "prompt": prompt
        }

    @asynccontextmanager
    async def _post(self, path, body, status=200):
        data = body if isinstance(body, bytes) else json.dumps(body)
        async with self._session.post(path, data=data, headers=JSON_HEADERS) as response:
            if response.status == 503 and "Retry-After" in response.headers:
                assert "queue is full" in (await response.json())["error"]["message"], await response.text()
                raise QueueFullError
            assert response.status == status, f"{response.status} for {data!r:.200}: {await response.text()}"
            yield response


def _check_choices(body, choices, usage):
    finished = sorted(choice["index"] for choice in choices if choice["finish_reason"] in ("stop", "length"))
    assert finished == list(range(body["n"])), f"of {body['n']} choices, {finished} finished"
    max_tokens = body["n"] * body["max_tokens"]
    min_tokens = max_tokens if body["ignore_eos"] else body["n"]
    assert min_tokens <= usage["completion_tokens"] <= max_tokens, f"{usage} for {body}"
