"""Admission control for routed requests, and the load reports that tell routers the spare capacity."""

import asyncio
from collections.abc import AsyncIterator, Sequence

import msgspec

from pagetide.api.engine_client import EngineClient
from pagetide.config.engine import EngineConfig
from pagetide.http.errors import ApiError
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.prefix_index import PrefixHash, PrefixIndex
from pagetide.protocol.router import (
    STATUS_NO_CAPACITY,
    LoadReport,
    ReplicaLoad,
    RoutedRequest,
    encode_frame,
    get_sequence_limit,
    get_waiting_token_limit,
)

_END_OF_REPORTS = b""


class AdmissionController:
    def __init__(
        self,
        engine: EngineClient,
        config: EngineConfig,
        info: EngineInfo,
        model_names: tuple[str, ...],
        fingerprint: str,
    ) -> None:
        self.fingerprint = fingerprint
        self._engine = engine
        self._info = info
        self._model_names = model_names
        self._sequence_limit = min(get_sequence_limit(info.max_num_seqs), engine.max_sequences)
        self._kv_capacity_tokens = info.kv_capacity_tokens
        self._cache_capacity_tokens = self._kv_capacity_tokens if config.enable_prefix_caching else 0
        self._can_preempt = config.scheduling_policy == "priority"
        self._prefix_index = PrefixIndex()
        self._subscribers: set[asyncio.Queue[bytes]] = set()
        self._reported_load: ReplicaLoad | None = None
        engine.on_stats_change = self._broadcast_report_if_changed

    def check_capacity(self, request: RoutedRequest) -> None:
        self._engine.check_ready()
        num_cached_tokens = self._prefix_index.count_cached_tokens(request.prefix_hashes)
        if not self._get_load().can_admit(request.priority, num_cached_tokens):
            raise ApiError(STATUS_NO_CAPACITY, "The server has no spare capacity.")

    def admit_request(self, request: RoutedRequest) -> None:
        self.check_capacity(request)
        if request.prefix_hashes:
            self._prefix_index.add(request.prefix_hashes, self._cache_capacity_tokens)
            self.broadcast_report(request.prefix_hashes)

    async def stream_reports(self) -> AsyncIterator[bytes]:
        """Yield one router's reports. The first has the entire prefix index, and later ones its additions."""
        queue: asyncio.Queue[bytes] = asyncio.Queue()
        self._subscribers.add(queue)
        try:
            yield self._encode_report(self._get_load(), self._prefix_index.get_snapshot())
            while (report := await queue.get()) != _END_OF_REPORTS:
                yield report
        finally:
            self._subscribers.remove(queue)

    def broadcast_report(self, prefix_hashes: Sequence[PrefixHash] = ()) -> None:
        self._reported_load = self._get_load()
        self._broadcast_frame(self._encode_report(self._reported_load, prefix_hashes))

    def close_report_streams(self) -> None:
        self._broadcast_frame(_END_OF_REPORTS)

    def _broadcast_report_if_changed(self) -> None:
        if self._get_load() != self._reported_load:
            self.broadcast_report()

    def _broadcast_frame(self, frame: bytes) -> None:
        for queue in self._subscribers:
            queue.put_nowait(frame)

    def _encode_report(self, load: ReplicaLoad, prefix_hashes: Sequence[PrefixHash]) -> bytes:
        return encode_frame(msgspec.msgpack.encode(LoadReport(load, self._model_names, list(prefix_hashes))))

    def _get_load(self) -> ReplicaLoad:
        engine = self._engine
        stats = engine.get_stats()
        num_sequences = stats.num_running + stats.num_waiting
        free_kv_fraction = 1 - stats.kv_cache_usage if stats.num_running else 1
        waiting_token_limit = get_waiting_token_limit(
            self._info.max_num_batched_tokens,
            int(free_kv_fraction * self._kv_capacity_tokens),
            stats.step_cost,
        )
        return ReplicaLoad(
            num_sequences=num_sequences,
            free_sequences=self._sequence_limit - num_sequences,
            free_tokens=waiting_token_limit - stats.num_waiting_tokens,
            cache_capacity_tokens=self._cache_capacity_tokens,
            preemption_threshold=self._get_preemption_threshold(),
            fingerprint=self.fingerprint,
            is_draining=engine.is_draining or not engine.is_alive,
            num_pending_prompt_tokens=stats.num_prefill_tokens + stats.num_waiting_tokens,
            prefill_seconds_per_token=stats.step_cost.per_token,
        )

    def _get_preemption_threshold(self) -> int | None:
        """Return the highest priority value in the batch. A request with a lower value preempts it."""
        if not self._can_preempt:
            return None
        return max(sorted(self._engine.get_priorities())[: self._info.max_num_seqs], default=None)
