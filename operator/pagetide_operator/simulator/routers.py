"""Simulated routers: Pagetide's, and the least-loaded balancer of other stacks."""

from bisect import bisect_right

import numpy as np

from pagetide.config.router import RouterConfig
from pagetide.protocol.engine import StepCost
from pagetide.protocol.prefix_index import PrefixHash
from pagetide.protocol.router import ReplicaLoad, get_sequence_limit, get_waiting_token_limit
from pagetide.protocol.traces import TRACE_BLOCK_TOKENS
from pagetide.router.dispatcher import Dispatcher, QueuedRequest, Replica
from pagetide_operator.simulator import engine
from pagetide_operator.simulator.deployment import Deployment
from pagetide_operator.simulator.scenario import Scenario

type Router = PagetideRouter | LeastLoadedRouter


class LeastLoadedRouter:
    """Queues requests only while no pod is ready. Otherwise they wait in the pods."""

    def __init__(self, scenario: Scenario, deployment: Deployment) -> None:
        self.accepted = self.waiting = self.waiting_tokens = 0
        self._deployment = deployment
        self._arrivals = scenario.arrivals
        self._num_sent = 0

    def run_until(self, end_time: float) -> None:
        self._num_sent = engine.dispatch_least_loaded(*self._deployment.arrays, self._num_sent, end_time)
        self.accepted = bisect_right(self._arrivals, end_time)
        self.waiting = self.accepted - self._num_sent


class PagetideRouter:
    """The real `Dispatcher`, with the queue's timeout and size limit, and the servers' load reports."""

    def __init__(self, scenario: Scenario, deployment: Deployment) -> None:
        hardware = scenario.hardware
        self.accepted = 0
        self._deployment, self._trace, self._hardware = deployment, scenario.accepted, hardware
        self._queue_timeout = scenario.spec.router.queue_timeout or RouterConfig.queue_timeout
        self._dispatcher = Dispatcher(scenario.spec.autoscaling.target_ttft_seconds)
        self._replicas: dict[int, Replica] = {}  # by engine id, in the order of `Deployment.engines`
        self._step_cost = StepCost(
            hardware.per_step, hardware.per_token, hardware.per_kv_token, hardware.per_attention_pair
        )
        self._now = 0.0
        # Every step consumes KV cache, but a load report changes only once less than this is free.
        self._max_free_kv_tokens = self._get_waiting_token_limit(hardware.kv_tokens)

    @property
    def waiting(self) -> int:
        return len(self._dispatcher.queue)

    @property
    def waiting_tokens(self) -> int:
        return sum(request.num_prompt_tokens for request in self._dispatcher.queue)

    def run_until(self, end_time: float) -> None:
        dispatcher, queue, trace = self._dispatcher, self._dispatcher.queue, self._trace
        engine_ids = self._deployment.engines["id"].tolist()
        self._replicas = {engine_id: self._replicas.get(engine_id) or Replica() for engine_id in engine_ids}
        dispatcher.replicas = list(self._replicas.values())
        for replica in dispatcher.replicas:  # The Deployment may have been scaled, so all report again.
            replica.load = None
        last_reports = np.full((len(engine_ids), 4), -1)
        while queue and queue[0].arrival_time + self._queue_timeout <= self._now:
            dispatcher.remove_request(queue[0])
        while True:
            arrival = trace[self.accepted].arrival if self.accepted < len(trace) else float("inf")
            self._now = min(arrival, end_time)
            if queue:
                self._now = engine.run_until_load_changes(*self._deployment.arrays, self._now)
            else:
                engine.run_until(*self._deployment.arrays, self._now)
            if self._now == arrival:
                self._accept_next_request()
            if queue:
                self._dispatch_requests(last_reports)
            if len(queue) > RouterConfig.max_num_queued_reqs:
                dispatcher.remove_request(queue[-1])
            if self._now == end_time != arrival:
                return

    def _accept_next_request(self) -> None:
        request = self._trace[self.accepted]
        self.accepted += 1
        self._dispatcher.add_request(
            QueuedRequest(
                num_prompt_tokens=request.prompt_tokens,
                prefix_hashes=[PrefixHash(block_id, TRACE_BLOCK_TOKENS) for block_id in request.block_ids],
                arrival_time=self._now,
                arrival_number=self.accepted,
            )
        )

    def _dispatch_requests(self, last_reports: np.ndarray) -> None:
        self._apply_load_reports(last_reports)
        for request, replica in self._dispatcher.assign_requests(self._now):
            index = self._dispatcher.replicas.index(replica)
            engine.submit_request(*self._deployment.arrays, index, request.arrival_number - 1, self._now)
            replica.reservations.remove(request)
            replica.prefix_index.add(request.prefix_hashes, self._hardware.kv_tokens)
            if self._dispatcher.queue:
                self._apply_load_reports(last_reports)

    def _apply_load_reports(self, last_reports: np.ndarray) -> None:
        hardware = self._hardware
        reports = engine.collect_load_reports(
            self._deployment.engines, last_reports, hardware.kv_tokens, self._max_free_kv_tokens, self._now
        )
        for index, (num_sequences, free_kv_tokens, waiting_tokens, prompt_tokens) in reports:
            self._dispatcher.replicas[index].load = ReplicaLoad(
                num_sequences=num_sequences,
                free_sequences=get_sequence_limit(hardware.max_num_seqs) - num_sequences,
                free_tokens=self._get_waiting_token_limit(free_kv_tokens) - waiting_tokens,
                cache_capacity_tokens=hardware.kv_tokens,
                num_pending_prompt_tokens=prompt_tokens,
                prefill_seconds_per_token=hardware.per_token,
            )

    def _get_waiting_token_limit(self, free_kv_tokens: int) -> int:
        return get_waiting_token_limit(self._hardware.max_num_batched_tokens, free_kv_tokens, self._step_cost)
