"""The benefit and overhead of routing, on real servers that are each pinned to one core."""

import asyncio
import itertools
import json
import os
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import aiohttp

from benchmarks.context import Row
from benchmarks.processes import PinnedProcess, compare_latency, run_pinned, run_router
from pagetide.bench.summary import summarize_run
from pagetide.bench.workloads import Workload

NUM_CONVERSATIONS, NUM_TURNS, NUM_CLIENTS = 20, 6, 4
CACHE_BLOCKS = 1280  # of 16 tokens, divided among the replicas

_WORDS = "sea tide moon wind rock sand boat wave salt fish gull rope net light shore storm".split()  # noqa: SIM905


@dataclass
class Pool:
    servers: list[PinnedProcess]
    routers: list[PinnedProcess]


@contextmanager
def run_pool(model: str, num_replicas: int) -> Iterator[Pool]:
    """Two routers, as in a cluster. They and the clients share the servers' cores."""
    cores = sorted(os.sched_getaffinity(0))
    flags = (
        "--port",
        "0",
        "--behind-router",
        "--max-num-seqs",
        "8",
        "--num-gpu-blocks-override",
        str(CACHE_BLOCKS // num_replicas),
    )
    with ExitStack() as stack:
        servers = [
            stack.enter_context(run_pinned("pagetide", "serve", model, *flags, cores=[core]))
            for core in itertools.islice(itertools.cycle(cores), num_replicas)
        ]
        yield Pool(servers, [stack.enter_context(run_router(servers, cores)) for _ in range(2)])


def measure_multi_turn_chat(pool: Pool) -> list[Row]:
    """Each policy has its own `cache_salt`, so it cannot hit the other's cached prefixes."""
    policies = {"round-robin": pool.servers, "router": pool.routers}
    return [
        {"policy": name} | asyncio.run(_run_conversations(targets, salt=name))
        for name, targets in policies.items()
    ]


def measure_latency(pool: Pool) -> list[Row]:
    """One prompt token and one output token, so that the router's overhead is measurable."""
    with run_router(pool.servers[:1], sorted(os.sched_getaffinity(0))) as router:
        return compare_latency(pool.servers[0], router, Workload(1, 30, (1, 1), (1, 1)).build_load(0))


def measure_saturation(pool: Pool) -> list[Row]:
    """Three times `--max-num-seqs` clients on one server. The router must keep its batch full."""
    load, server = Workload(24, 64, (16, 128), (16, 64)).build_load(0), pool.servers[0]
    rates: dict[str, list[float]] = {"direct": [], "routed": []}
    with run_router([server], sorted(os.sched_getaffinity(0))) as router:
        for seed, path in enumerate(["direct", "routed", "routed", "direct"]):
            records = (router if path == "routed" else server).send_load(replace(load, seed=seed))
            rates[path].append(summarize_run(records).output_tokens_per_second)
    return [{"path": path, "output_tokens_per_second": statistics.mean(rates[path])} for path in rates]


async def _run_conversations(targets: list[PinnedProcess], salt: str) -> Row:
    """Sends to `targets` round-robin. After each turn, a conversation rejoins the back half of the queue."""
    rng, round_robin = random.Random(0), itertools.cycle(targets)

    def sample_words(count: int) -> str:
        return " ".join(rng.choices(_WORDS, k=count))

    system = {"role": "system", "content": sample_words(100)}
    queue = [[system, {"role": "user", "content": sample_words(350)}] for _ in range(NUM_CONVERSATIONS)]
    ttfts, usages, start = [], [], time.perf_counter()

    async def run_client(session: aiohttp.ClientSession) -> None:
        while queue:
            messages = queue.pop(0)
            ttft, text, usage = await _send_chat_request(session, next(round_robin).url, messages, salt)
            ttfts.append(ttft)
            usages.append(usage)
            if len(messages) < 2 * NUM_TURNS:
                messages += (
                    {"role": "assistant", "content": text},
                    {"role": "user", "content": sample_words(25)},
                )
                queue.insert(rng.randint(len(queue) // 2, len(queue)), messages)

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(run_client(session) for _ in range(NUM_CLIENTS)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return {
        "ttft_p50_ms": statistics.median(ttfts) * 1000,
        "ttft_mean_ms": statistics.mean(ttfts) * 1000,
        "prompt_cached_percent": 100 * cached / sum(usage["prompt_tokens"] for usage in usages),
        "turns_per_second": len(ttfts) / (time.perf_counter() - start),
    }


async def _send_chat_request(
    session: aiohttp.ClientSession, url: str, messages: list[dict[str, str]], salt: str
) -> tuple[float, str, Row]:
    body = {"messages": messages, "max_tokens": 16, "ignore_eos": True, "temperature": 0, "cache_salt": salt}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    send_time = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        lines = [(time.perf_counter(), line) async for line in response.content]
    events = [json.loads(line[6:]) for _, line in lines if line.startswith(b"data: {")]
    text = "".join(choice["delta"].get("content", "") for event in events for choice in event["choices"])
    return lines[0][0] - send_time, text, events[-1]["usage"]  # the first chunk comes with the first token
