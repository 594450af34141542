"""The API process's side of the engine: it submits sequences, and delivers their output to each request."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

from pagetide.api.metrics import SequenceTimes, ServerMetrics
from pagetide.http.errors import ApiError
from pagetide.outputs.processor import Choice
from pagetide.protocol.engine import GRAMMAR_ERROR_PREFIX, EngineStats
from pagetide.protocol.engine_channel import Commands, Update, serialize_request
from pagetide.protocol.framing import MessageDecoder, encode_message


class Generation:
    """A request in flight. Output accumulates in its choices, so a slow reader gets fewer, larger chunks."""

    def __init__(self, choices: list[Choice], arrival_time: float, *, is_streaming: bool) -> None:
        self.choices = choices
        self.arrival_time = arrival_time
        self.error: ApiError | None = None
        self.is_streaming = is_streaming
        self._num_unfinished = len(choices)
        self._updated_choices: dict[Choice, None] = {}  # An ordered set.
        self._loop = asyncio.get_running_loop()
        # Done when the generation has finished or, for a stream, has new output. Cheaper than an Event.
        self.updated: asyncio.Future[None] = self._loop.create_future()

    @property
    def is_finished(self) -> bool:
        return not self._num_unfinished or self.error is not None

    def notify_output(self, choice: Choice) -> None:
        if choice.finish_reason == "error":
            status = 400 if (choice.error or "").startswith(GRAMMAR_ERROR_PREFIX) else 500
            self.fail(ApiError(status, f"Generation failed: {choice.error}"))
            return
        self._updated_choices[choice] = None
        if choice.finish_reason:
            self._num_unfinished -= 1
        if self.is_streaming or not self._num_unfinished:
            self._wake_handler()

    def fail(self, error: ApiError) -> None:
        if not self.is_finished:
            self.error = error
            self._wake_handler()

    def take_updated_choices(self) -> Iterable[Choice]:
        """Return the choices that have new output, and reset `updated`."""
        choices, self._updated_choices = self._updated_choices, {}
        self.updated = self._loop.create_future()
        return choices

    def _wake_handler(self) -> None:
        if not self.updated.done():
            self.updated.set_result(None)


@dataclass(slots=True)
class _ActiveSequence:
    choice: Choice
    generation: Generation
    times: SequenceTimes


class EngineClient(asyncio.Protocol):
    def __init__(self, metrics: ServerMetrics, max_sequences: int) -> None:
        self.is_alive = True
        self.is_draining = False
        self.generations: set[Generation] = set()
        self.on_stats_change: Callable[[], None] = lambda: None  # Called if the stats may have changed.
        self._metrics = metrics
        self.max_sequences = max_sequences  # Running and waiting.
        self._sequences: dict[int, _ActiveSequence] = {}
        self._decoder = MessageDecoder(Update)
        self._pending_commands: Commands | None = None
        self._stats = EngineStats()
        self._last_progress_time: float | None = None  # None while the engine has no work.
        # The prompt tokens of each request that the engine has not read yet.
        self._unread_prompt_lengths: deque[int] = deque()

    async def connect(self, engine_socket: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=engine_socket)

    def check_ready(self) -> None:
        if self.is_draining or not self.is_alive:
            raise ApiError(503, "The server is shutting down.")

    def check_capacity(self, num_pending: int = 0) -> None:
        """Any spare capacity admits a request of any size, or one with many prompts could never run."""
        self.check_ready()
        if len(self._sequences) + num_pending >= self.max_sequences:
            self._metrics.record_rejection()
            raise ApiError(503, "The queue is full (--max-num-queued-reqs). Try again shortly.")

    @contextmanager
    def run_generation(self, generation: Generation) -> Iterator[None]:
        """Submit the sequences. On exit, abort the unfinished ones, which frees their KV blocks."""
        self.check_capacity()
        self._last_progress_time = self._last_progress_time or time.monotonic()
        self.generations.add(generation)
        for choice in generation.choices:
            times = SequenceTimes(generation.arrival_time)
            self._sequences[choice.sequence.id] = _ActiveSequence(choice, generation, times)
        sequences = [choice.sequence for choice in generation.choices]
        self._get_pending_commands().add.append(serialize_request(sequences))
        self._unread_prompt_lengths.append(
            sum(len(choice.sequence.prompt_token_ids) for choice in generation.choices)
        )
        self.on_stats_change()
        try:
            yield
        finally:
            self.generations.remove(generation)
            for choice in generation.choices:
                if self._sequences.pop(choice.sequence.id, None):
                    self._get_pending_commands().abort.append(choice.sequence.id)
                    self._metrics.record_abort()

    def fail_all(self, error: ApiError) -> None:
        for generation in self.generations:
            generation.fail(error)

    def get_stall_seconds(self) -> float:
        """It keeps counting after clients disconnect, because a live engine also acknowledges aborts."""
        return time.monotonic() - self._last_progress_time if self._last_progress_time else 0.0

    def get_priorities(self) -> list[int]:
        return [entry.choice.sequence.priority for entry in self._sequences.values()]

    def get_stats(self) -> EngineStats:
        """Return the last step's stats, adjusted for the sequences added and aborted since."""
        num_running = min(self._stats.num_running, len(self._sequences))
        num_waiting = len(self._sequences) - num_running
        num_tokens = self._stats.num_waiting_tokens + sum(self._unread_prompt_lengths) if num_waiting else 0
        return replace(
            self._stats, num_running=num_running, num_waiting=num_waiting, num_waiting_tokens=num_tokens
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_alive = False
        self.fail_all(ApiError(500, "The engine died. See the server's log."))

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        for update in self._decoder.feed(data):
            self._stats = update.stats
            for _ in range(update.num_new_requests):
                self._unread_prompt_lengths.popleft()
            self._metrics.record_step(update.step)
            for output in update.step.outputs:
                if (entry := self._sequences.get(output.id)) is None:
                    continue  # The engine has not read its abort yet.
                choice = entry.choice
                choice.add_output(output)
                self._metrics.record_output(entry.times, choice, output, now)
                entry.generation.notify_output(choice)
                if choice.finish_reason:
                    del self._sequences[output.id]
                    if not output.finish_reason:
                        self._get_pending_commands().abort.append(output.id)
        self._last_progress_time = now if self._sequences else None
        self.on_stats_change()

    def _get_pending_commands(self) -> Commands:
        """Return the message that is sent at the end of this event loop iteration."""
        if self._pending_commands is None:
            self._pending_commands = Commands()
            asyncio.get_running_loop().call_soon(self._send_commands)
        return self._pending_commands

    def _send_commands(self) -> None:
        commands, self._pending_commands = self._pending_commands, None
        if not self._transport.is_closing():
            self._transport.write(encode_message(commands))
