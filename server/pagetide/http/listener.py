"""The listening socket. It binds at once, to detect a port conflict early, and listens when ready."""

import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from pagetide.errors import StartupError
from pagetide.sockets import bind_socket, format_address

_ACCEPTS_PER_ITERATION = 16


def raise_open_file_limit() -> None:
    """Each connection takes a file descriptor, and a full queue exceeds the usual soft limit of 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS rejects its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class Listener:
    def __init__(self, host: str, port: int, flags: str = "--host or --port") -> None:
        raise_open_file_limit()
        self._flags = flags
        self._host, self._port = host, port
        with self._translate_errors():
            self.socket = bind_socket(host, port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def listen(self) -> str:
        """Start accepting connections, and return the URL."""
        with self._translate_errors():
            self.socket.listen()
        bound_host, port = self.socket.getsockname()[:2]
        return f"http://{format_address(self._host or bound_host, port)}"

    def duplicate_sockets(self) -> list[socket.socket]:
        """Return the sockets to serve on. uvloop accepts one connection from each per loop iteration.

        With one socket and a busy loop, a burst of connections and any probe behind it wait for seconds.
        """
        return [self.socket, *(self.socket.dup() for _ in range(_ACCEPTS_PER_ITERATION - 1))]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(
                f"Cannot listen on {format_address(self._host, self._port)} ({error.strerror}): "
                f"choose another {self._flags}."
            ) from None
