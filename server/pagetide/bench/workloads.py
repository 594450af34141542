"""Builds load patterns, the requests to send and their timing, from a named workload or a trace."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pagetide.protocol.traces import TRACE_BLOCK_TOKENS, TraceRequest

DEFAULT_VOCAB_SIZE = 32_000  # No current model has a smaller vocabulary.


class PromptSegment(NamedTuple):
    """Random tokens. Within a `LoadPattern`, segments with the same `key` have the same tokens."""

    key: int
    length: int


class Request(NamedTuple):
    segments: tuple[PromptSegment, ...]
    output_tokens: int
    arrival: float = 0.0

    @property
    def prompt_tokens(self) -> int:
        return sum(segment.length for segment in self.segments)


@dataclass(frozen=True)
class LoadPattern:
    """Closed loop if `concurrency` is set. Otherwise open loop: each request is sent at its `arrival`."""

    requests: Sequence[Request]
    seed: int
    concurrency: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    vocab_size: int = DEFAULT_VOCAB_SIZE

    def build_prompt(self, request: Request) -> list[int]:
        """Prompts are built on demand, because those of a trace can total gigabytes."""
        min_token_id = self.vocab_size // 32  # Special tokens usually have low ids.
        token_ids: list[int] = []
        for segment in request.segments:
            rng = np.random.default_rng([segment.key, self.seed])
            token_ids += rng.integers(min_token_id, self.vocab_size, segment.length).tolist()
        return token_ids

    def with_poisson_arrivals(self, rate: float) -> LoadPattern:
        intervals = np.random.default_rng(0).exponential(1 / rate, len(self.requests))
        arrivals = (intervals.cumsum() - intervals[0]).tolist()
        requests = [
            request._replace(arrival=arrival)
            for request, arrival in zip(self.requests, arrivals, strict=True)
        ]
        return replace(self, requests=requests, concurrency=None)


@dataclass(frozen=True)
class Workload:
    num_clients: int
    num_requests: int
    prompt_range: tuple[int, int]  # inclusive, in tokens, excluding the shared prefix
    output_range: tuple[int, int]
    shared_prefix_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0

    def build_load(self, seed: int) -> LoadPattern:
        """`seed` selects token ids but not lengths, so runs do equal work and share no cached prefix."""
        rng = random.Random(0)
        prefix = (PromptSegment(0, self.shared_prefix_tokens),) if self.shared_prefix_tokens else ()
        requests = []
        for index in range(self.num_requests):
            suffix = PromptSegment(1 + index, rng.randint(*self.prompt_range))
            requests.append(Request((*prefix, suffix), rng.randint(*self.output_range)))
        return LoadPattern(requests, seed, self.num_clients, self.temperature, self.top_p)


WORKLOADS = {
    "single": Workload(1, 3, (128, 128), (128, 128)),
    "chat": Workload(32, 64, (64, 512), (32, 256)),
    "chat-sampled": Workload(32, 64, (64, 512), (32, 256), temperature=0.7, top_p=0.9),
    "shared-prefix": Workload(32, 64, (16, 48), (64, 128), shared_prefix_tokens=2048),
    "long-prompt": Workload(4, 8, (1500, 2500), (16, 16)),
}


def build_trace_load(trace: Sequence[TraceRequest], seed: int, speed: float = 1.0) -> LoadPattern:
    requests = []
    for index, row in enumerate(trace):
        segments, remaining = [], row.prompt_tokens
        # Even keys are the trace's blocks. Odd keys are unique to one request.
        for block_id in row.block_ids:
            segments.append(PromptSegment(2 * block_id, min(remaining, TRACE_BLOCK_TOKENS)))
            remaining -= segments[-1].length
        segments.append(PromptSegment(2 * index + 1, remaining))
        requests.append(Request(tuple(segments), row.output_tokens, row.arrival / speed))
    return LoadPattern(requests, seed)


def generate_seed() -> int:
    return random.SystemRandom().getrandbits(31)
