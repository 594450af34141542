"""The inputs that all policies in a comparison share: the traffic, the hardware and the service."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pagetide.protocol.traces import TRACE_BLOCK_TOKENS, TraceRequest
from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.simulator.engine import NO_INDEX, Hardware, Request, to_structured_array


@dataclass(frozen=True)
class Scenario:
    trace: Sequence[TraceRequest]
    hardware: Hardware
    spec: Spec
    startup_seconds: float
    slo_seconds: float

    @property
    def duration(self) -> float:
        return self.trace[-1].arrival

    @cached_property
    def accepted(self) -> list[TraceRequest]:
        """The requests that fit in a replica's context length and KV cache. The others are rejected."""
        max_length = min(self.hardware.kv_tokens, self.spec.engine.max_model_len or self.hardware.kv_tokens)
        has_prefix_caching = self.spec.engine.enable_prefix_caching is not False
        return [
            request if has_prefix_caching else request._replace(block_ids=())
            for request in self.trace
            if request.prompt_tokens + request.output_tokens <= max_length
        ]

    @cached_property
    def arrivals(self) -> list[float]:
        return [request.arrival for request in self.accepted]

    @cached_property
    def requests(self) -> np.ndarray:
        """`accepted` as a structured array of `Request`. Each simulation mutates its own copy."""
        rows = []
        last_user: dict[int, int] = {}  # block id -> request index
        for index, request in enumerate(self.accepted):
            block_ids = request.block_ids
            num_known = next(
                (i for i, block in enumerate(block_ids) if block not in last_user), len(block_ids)
            )
            rows.append(
                Request(
                    arrival=request.arrival,
                    prompt_tokens=request.prompt_tokens,
                    output_tokens=request.output_tokens,
                    prefix_parent=last_user[block_ids[num_known - 1]] if num_known else NO_INDEX,
                    prefix_tokens=min(num_known * TRACE_BLOCK_TOKENS, request.prompt_tokens - 1),
                    length=request.prompt_tokens,
                )
            )
            last_user |= dict.fromkeys(block_ids, index)
        return to_structured_array(Request, rows)
