"""The CPU time of each feature through each interface, at a typical size and at ten times that size.

The model is one tiny random layer with the real vocabulary, so nearly all the time is serving overhead.
"""

import asyncio
import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import torch
import uvloop

from benchmarks.context import BenchmarkContext, Row, log_progress
from benchmarks.processes import PinnedProcess, run_pinned, run_router
from pagetide import LLM, SamplingParams
from pagetide.errors import StartupError
from pagetide.http.listener import raise_open_file_limit

_TINY_CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 32768,
}
_OPTIONS = {"load_format": "dummy", "device": "cpu", "kv_cache_memory_bytes": "64M"}
_WORDS = ["tide", "page", "cache", "block", "queue", "river", "stone", "light", "model", "token"]
_PERSON = {"properties": {"name": {"type": "string", "maxLength": 40}, "member": {"type": "boolean"}}}
# It requires more tokens than any case's `max_tokens`, so every response has a known length.
_SCHEMA = {
    "type": "object",
    "properties": {"people": {"type": "array", "minItems": 200, "items": _PERSON | {"type": "object"}}},
    "required": ["people"],
}


class Case(NamedTuple):
    """Chat requests that are sent concurrently."""

    num_requests: int = 32
    max_tokens: int = 16
    words_per_message: int = 16
    num_messages: int = 1
    sampling: dict[str, Any] = {}  # noqa: RUF012
    chat: dict[str, Any] = {}  # noqa: RUF012
    is_offline: bool = False

    @property
    def params(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "temperature": 0, "ignore_eos": True, **self.sampling}

    @property
    def output_tokens(self) -> int:
        return self.num_requests * self.max_tokens * self.sampling.get("n", 1)

    def build_conversations(self) -> list[list[dict[str, str]]]:
        """Random on each call, so that none hits the prefix cache."""
        return [
            [
                {"role": "user", "content": " ".join(random.choices(_WORDS, k=self.words_per_message))}
                for _ in range(self.num_messages)
            ]
            for _ in range(self.num_requests)
        ]


def build_cases(size: int) -> dict[str, Case]:
    make_case = partial(Case, max_tokens=16 * size)
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.5}
    tools = [{"function": {"name": f"tool_{index}", "parameters": _SCHEMA}} for index in range(3 * size)]
    return {
        "plain": make_case(),
        "logprobs": make_case(sampling={"logprobs": 20}),
        "penalties": make_case(words_per_message=100 * size, sampling=penalties),
        "logit bias": make_case(sampling={"logit_bias": dict.fromkeys(range(1000, 1000 + 300 * size), -5)}),
        "stop strings": make_case(
            sampling={"stop": [f" the end, part {index}" for index in range(6 * size)]}
        ),
        "JSON schema": make_case(sampling={"structured_outputs": {"json": _SCHEMA}}),
        "tool calls": make_case(chat={"tools": tools, "tool_choice": "required"}),
        "n = 16": make_case(num_requests=2, words_per_message=400 * size, sampling={"n": 16}),
        "prompt logprobs": Case(
            num_requests=1, words_per_message=200 * size, sampling={"prompt_logprobs": 5}
        ),
        "long context": Case(num_requests=1, words_per_message=3000 * size),
        "long conversation": Case(num_requests=4, words_per_message=4, num_messages=50 * size),
        "queue": Case(num_requests=100 * size, max_tokens=4),
        "offline batch": Case(num_requests=1000 * size, max_tokens=4, is_offline=True),
    }


def measure_features(context: BenchmarkContext) -> list[Row]:
    raise_open_file_limit()
    with tempfile.TemporaryDirectory() as directory:
        write_tiny_model(Path(directory), context)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in _OPTIONS.items()]
        serve = "serve", directory, "--port=0", "--behind-router", *flags
        cores = psutil.Process().cpu_affinity()[:1]  # A second thread's spin-wait would count as CPU time.
        with run_pinned("pagetide", *serve, cores=cores) as server, run_router([server], cores) as routed:
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            try:
                return _measure_interfaces(LLM(directory, **_OPTIONS), server, routed)
            finally:
                torch.set_num_threads(threads)


def write_tiny_model(directory: Path, context: BenchmarkContext) -> None:
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        if (context.model_directory / name).exists():
            shutil.copy(context.model_directory / name, directory)
    (directory / "config.json").write_text(
        json.dumps(_TINY_CONFIG | {"vocab_size": context.model_config.vocab_size})
    )


def _measure_interfaces(llm: LLM, server: PinnedProcess, routed: PinnedProcess) -> list[Row]:
    def list_server_pids() -> list[int]:
        return [process.pid for process in (server.handle, *server.handle.children())]

    interfaces: dict[str, tuple[Callable[[Case], int], Callable[[], list[int]]]] = {
        "python": (partial(generate_offline, llm), lambda: [psutil.Process().pid]),
        "http": (partial(send_http, server.url), list_server_pids),
        "router": (partial(send_http, routed.url), lambda: [*list_server_pids(), routed.handle.pid]),
    }
    rows = []
    for (name, typical_case), large_case in zip(
        build_cases(1).items(), build_cases(10).values(), strict=True
    ):
        log_progress(f"  {name}")
        for interface, (send, pids) in interfaces.items():
            if interface == "python" or not typical_case.is_offline:
                send(typical_case._replace(num_requests=1))  # The first call compiles and imports.
                small, large = (_measure_cpu_ms(send, case, pids()) for case in (typical_case, large_case))
                result = {"usual_cpu_ms": small, "tenfold_cpu_ms": large, "growth": large / small}
                rows.append({"name": name, "interface": interface, **result})
    return rows


def _measure_cpu_ms(send: Callable[[Case], int], case: Case, pids: list[int]) -> float:
    def read_cpu_seconds() -> float:
        # Linux's clock for a process's CPU time. /proc rounds that to 10 ms.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

    before = read_cpu_seconds()
    if (tokens := send(case)) != case.output_tokens:
        raise StartupError(f"Received {tokens} tokens, expected {case.output_tokens}, so the run is invalid.")
    return 1000 * (read_cpu_seconds() - before)


def generate_offline(llm: LLM, case: Case) -> int:
    results = llm.chat(case.build_conversations(), SamplingParams(**case.params), use_tqdm=False, **case.chat)
    return sum(len(output.token_ids) for result in results for output in result.outputs)


def send_http(url: str, case: Case) -> int:
    fields = case.params | case.chat | {"stream": True, "stream_options": {"include_usage": True}}
    if "logprobs" in fields:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}

    async def post_conversation(session: aiohttp.ClientSession, messages: list[dict[str, str]]) -> int:
        async with session.post("/v1/chat/completions", json=fields | {"messages": messages}) as response:
            body = await response.read()
        if b'"usage"' not in body:
            raise StartupError(f"A request failed, so the run is invalid: {body[-300:]!r}")
        return json.loads(body.split(b"\n\ndata: ")[-2])["usage"]["completion_tokens"]

    async def post_all() -> int:
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            posts = (post_conversation(session, messages) for messages in case.build_conversations())
            return sum(await asyncio.gather(*posts))

    return uvloop.run(post_all())
