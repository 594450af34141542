"""The interface between the engine's loop and a KV connector.

A connector reads and fills the prefix cache through `Engine.block_transfer`. To the scheduler, a load is
therefore a prefix cache hit, and a failed load is a miss.
"""

import socket
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from pagetide.protocol.engine import NewSequence


class KVConnector:
    """The loop calls these methods on the engine's thread, so none may block. The defaults move no blocks."""

    # If set, another server can load this one's blocks by passing it as `NewSequence.kv_transfer_params`.
    kv_transfer_params = ""

    def __init__(self) -> None:
        self._call_queue = EngineCallQueue()

    def add_request(self, sequences: list[NewSequence]) -> list[NewSequence]:
        """Return the sequences that can start now. The connector holds the others while their blocks load."""
        return sequences

    def abort_sequence(self, sequence_id: int) -> None:
        """Drop the sequence if it is held."""

    def run_between_steps(self) -> list[NewSequence]:
        """Do the work that needs the engine's thread, and return the held sequences that can now start."""
        self._call_queue.run_pending_calls()
        return []

    def fileno(self) -> int:
        """Readable while `run_between_steps` has work, which wakes an idle loop."""
        return self._call_queue.fileno()


class EngineCallQueue:
    """Lets a connector's threads use the engine, which is not thread-safe, between two steps."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()  # one byte for each pending call

    def fileno(self) -> int:
        return self._wakeup_reader.fileno()

    def call_on_engine_thread[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Block until the engine's thread has run `function`, and return its result."""
        future: Future[Result] = Future()
        self._calls.put((partial(function, *arguments), future))
        self._wakeup_writer.send(b"\0")
        return future.result()

    def run_pending_calls(self) -> None:
        """An exception stops the engine, as one in a step does."""
        for _ in range(self._calls.qsize()):
            self._wakeup_reader.recv(1)
            function, future = self._calls.get()
            future.set_result(function())
