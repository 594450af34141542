"""Validates user-supplied grammars in a child process with CPU, memory and stack limits.

llguidance recurses along a chain of rules or `$ref`s until the stack overflows, and some grammars are very
slow to compile. In a thread, the overflow could not be caught, nor the compilation canceled.
"""

import functools
import os
import resource
import signal
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from pagetide.subprocesses import ChildProcess, run_child

MAX_CPU_SECONDS = 5
_MAX_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2**20  # well below the stack size of the engine's threads
_MAX_MESSAGE_LENGTH = 300

_idle_workers: list[tuple[ChildProcess, Connection]] = []


class TooComplexError(Exception):
    """Raised rather than returned, so that it is not cached: the process may have died of another cause."""


@functools.lru_cache(maxsize=128)
def validate_grammars(grammars: tuple[str, ...], cache_salt: str) -> list[str]:
    """Return each grammar's error message, or "" if it is valid. Blocking and thread-safe.

    `cache_salt` is only part of the cache key: a fast response must not reveal another tenant's grammar.
    """
    process, connection = _acquire_worker()
    try:
        connection.send(grammars)
        errors = connection.recv()
    except EOFError, OSError:
        connection.close()
        process.wait()
        raise TooComplexError from None
    _idle_workers.append((process, connection))
    return errors


def _acquire_worker() -> tuple[ChildProcess, Connection]:
    with suppress(IndexError):
        while True:
            process, connection = _idle_workers.pop()
            if process.poll() is None:
                return process, connection
    process = ChildProcess(__name__)
    return process, _open_connection(process.socket)


def _open_connection(peer: socket.socket) -> Connection:
    peer.setblocking(True)  # The application may have called `socket.setdefaulttimeout`.
    return Connection(peer.detach())


def _run_worker(parent: socket.socket) -> None:
    # A crash is an expected result, and its message may quote the request.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is already lower.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_serve_requests, args=(_open_connection(parent),))
    thread.start()
    thread.join()


def _serve_requests(connection: Connection) -> None:
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer("byte")
    while True:
        grammars = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # SIGPROF kills the process.
        errors = []
        for grammar in grammars:
            matcher = LLMatcher(tokenizer, grammar, log_level=0)
            matcher.compute_bitmask()
            errors.append(matcher.get_error().partition("\n")[0][:_MAX_MESSAGE_LENGTH])
        connection.send(errors)


if __name__ == "__main__":
    run_child(_run_worker)
