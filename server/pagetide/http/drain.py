"""Graceful shutdown: the process stays up until clients have their responses, or until the deadline."""

import asyncio
import logging
import math
import signal
import socket
import time
from collections.abc import Callable, Iterable

from pagetide.config.http import HttpConfig
from pagetide.http.connections import count_unacknowledged_bytes, reset_connection

logger = logging.getLogger(__name__)

FINAL_WRITE_SECONDS = 2  # Time to deliver the errors that open requests get at the deadline.
_POLL_SECONDS = 0.05


class Drain:
    """A response is delivered in three stages: its handler, its transport's buffer and the kernel's."""

    def __init__(
        self,
        config: HttpConfig,
        listening_socket: socket.socket,
        count_open_requests: Callable[[], int],
        get_transports: Callable[[], Iterable[asyncio.Transport]],
    ) -> None:
        self._config = config
        self._address = listening_socket.getsockname()[:2]
        self._count_open_requests = count_open_requests
        self._get_transports = get_transports
        self._deadline = math.inf

    @property
    def is_started(self) -> bool:
        return self._deadline != math.inf

    @property
    def is_expired(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def is_flushed(self) -> bool:
        """Whether every response has been passed to the kernel."""
        return not self._count_open_requests() and not self._find_unflushed_transports()

    def handle_signal(self, signal_number: int) -> bool:
        """Return whether this signal starts the drain. A later SIGINT makes it expire."""
        is_first = not self.is_started
        if is_first:
            self._deadline = time.monotonic() + self._config.shutdown_timeout
            logger.info("Draining %d open requests. Ctrl-C aborts them.", self._count_open_requests())
        elif signal_number == signal.SIGINT:
            self._deadline = 0.0
        return is_first

    async def flush_or_reset(self) -> None:
        """Allow `FINAL_WRITE_SECONDS`, then reset the connections whose responses are incomplete."""
        deadline = time.monotonic() + FINAL_WRITE_SECONDS
        while not self.is_flushed and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        for transport in self._find_unflushed_transports():
            reset_connection(transport)

    async def wait_until_acknowledged(self) -> None:
        """Wait for the kernel's send queues, which are discarded with a pod's network namespace.

        Call this once the connections are closed. It returns after `send_timeout` without progress.
        """
        previous_count, progress_time = 0, time.monotonic()
        while not self.is_expired and (byte_count := count_unacknowledged_bytes(*self._address)):
            if byte_count != previous_count:
                previous_count, progress_time = byte_count, time.monotonic()
            elif time.monotonic() - progress_time > self._config.send_timeout:
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _find_unflushed_transports(self) -> list[asyncio.Transport]:
        return [transport for transport in self._get_transports() if transport.get_write_buffer_size()]
