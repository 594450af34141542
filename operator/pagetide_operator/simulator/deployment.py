"""A Deployment of simulated engines. A pod's lifetime, and so its cost, includes startup and draining."""

from collections.abc import Callable

import numpy as np

from pagetide_operator.simulator.engine import Engine, Hardware, to_structured_array
from pagetide_operator.simulator.scenario import Scenario


class Deployment:
    def __init__(self, scenario: Scenario, replicas: int) -> None:
        """The initial `replicas` are ready at time 0."""
        self.replicas = replicas  # desired
        pods = [Engine(index, creation_time=0, ready_time=0, clock=0) for index in range(replicas)]
        self.engines = to_structured_array(Engine, pods)
        self.requests = scenario.requests.copy()
        self.hardware = to_structured_array(Hardware, [scenario.hardware])
        self._startup_seconds = scenario.startup_seconds
        self._num_created = replicas
        self._deleted_lifetimes: list[tuple[float, float]] = []

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The leading arguments of the compiled functions in `engine`."""
        return self.engines, self.requests, self.hardware

    @property
    def last_token_time(self) -> float:
        return float(self.engines["clock"].max(initial=0, where=self.engines["steps"] > 0))

    def list_pods(self) -> list[Engine]:
        return list(map(Engine._make, self.engines.tolist()))

    def set_replicas(self, replicas: int, now: float, get_deletion_cost: Callable[[Engine], int]) -> None:
        """Like a ReplicaSet, deletes unready pods first, then by deletion cost, then the newest."""
        pods = []
        for pod in self.list_pods():
            if pod.is_draining and not pod.running + pod.waiting:
                self._deleted_lifetimes.append((pod.creation_time, pod.clock))
            else:
                pods.append(pod)
        active = [pod for pod in pods if not pod.is_draining]
        active.sort(key=lambda pod: (pod.ready_time <= now, get_deletion_cost(pod), -pod.id))
        for pod in active[: max(0, len(active) - replicas)]:
            clock = pod.clock if pod.running else now
            pods[pods.index(pod)] = pod._replace(is_draining=True, clock=clock)
        ready_time = now + self._startup_seconds
        for _ in range(len(active), replicas):
            pods.append(Engine(self._num_created, creation_time=now, ready_time=ready_time, clock=ready_time))
            self._num_created += 1
        self.replicas, self.engines = replicas, to_structured_array(Engine, pods)

    def get_pod_lifetimes(self) -> np.ndarray:
        """[pods, 2]: creation and termination times. The latter is infinite for a pod that still exists."""
        existing = [
            (pod.creation_time, pod.clock if pod.is_draining and not pod.running else np.inf)
            for pod in self.list_pods()
        ]
        return np.array(self._deleted_lifetimes + existing).reshape(-1, 2)
