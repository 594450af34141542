"""Inspects and resets client connections, with TCP operations that asyncio's transports do not offer."""

import asyncio
import fcntl
import socket
import struct
import termios
import time
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path


class SendTimeoutMonitor:
    """Resets clients that have stopped reading. It polls, so that it adds no cost to a write."""

    def __init__(self, send_timeout: float) -> None:
        self._send_timeout = send_timeout
        # When each (transport, number of unsent bytes) was first seen.
        self._stall_times: dict[tuple[asyncio.Transport, int], float] = {}

    def reset_stalled_connections(self, transports: Iterable[asyncio.Transport]) -> None:
        now = time.monotonic()
        # A transport's buffer empties by megabytes, so only the kernel's queue shows slow progress.
        backlogs = (
            (transport, buffer_size + get_send_queue_size(transport))
            for transport in transports
            if (buffer_size := transport.get_write_buffer_size())
        )
        self._stall_times = {backlog: self._stall_times.get(backlog, now) for backlog in backlogs}
        for (transport, _), stall_time in self._stall_times.items():
            if now - stall_time > self._send_timeout:
                reset_connection(transport)


def reset_connection(transport: asyncio.Transport) -> None:
    """Close with RST. After a FIN, an HTTP/1.0 client would take a truncated stream for a complete one."""
    with suppress(OSError):
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", True, 0))
    transport.abort()


def get_send_queue_size(transport: asyncio.Transport) -> int:
    """Return the bytes in the kernel that the peer has not acknowledged, or 0 if that is unknown."""
    try:
        result = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    except OSError, ValueError:
        return 0
    return int(struct.unpack("i", result)[0])


def count_unacknowledged_bytes(host: str, port: int) -> int:
    """Sum the send queues of the connections accepted at this address, closed ones too. Only on Linux."""
    address = ip_address(host)
    try:
        lines = Path("/proc/net/tcp6" if address.version == 6 else "/proc/net/tcp").read_text().splitlines()
    except OSError:
        return 0
    # The table prints an address as 32-bit words in native byte order.
    hex_host = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", address.packed))
    suffix = f"{'' if address.is_unspecified else hex_host}:{port:04X}"
    return sum(
        int(queue_sizes.partition(":")[0], 16)
        for _, local_address, _, _, queue_sizes, *_ in map(str.split, lines[1:])
        if local_address.endswith(suffix)
    )
