"""Child processes that talk to their parent over a socket pair, and never outlive it."""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from pagetide.errors import ExitReason
from pagetide.logs import configure_logging


class ChildProcess(subprocess.Popen[bytes]):
    """Runs a module whose `__main__` calls `run_child`."""

    def __init__(self, module: str, *arguments: object) -> None:
        self.socket, child_socket = socket.socketpair()
        with child_socket:
            # Not `multiprocessing`, which would rerun the parent's script.
            # -P keeps files in the working directory from shadowing modules.
            command = [sys.executable, "-P", "-m", module, *map(str, (child_socket.fileno(), *arguments))]
            super().__init__(command, stdin=subprocess.DEVNULL, pass_fds=[child_socket.fileno()])


def run_child(main: Callable[..., None], clean_up: Callable[[], None] = lambda: None) -> NoReturn:
    """Call `main(parent_socket, *arguments)`. If the parent closes its socket, call `clean_up` and exit."""
    # A terminal or a supervisor may signal every process, while the parent still has requests to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent = socket.socket(fileno=int(sys.argv[1]))
    # On a thread, so that it works while the main thread loads a model or hangs in a step.
    watcher = threading.Thread(target=_exit_on_hangup, args=(parent.dup(), clean_up), daemon=True)
    watcher.start()
    configure_logging()
    try:
        main(parent, *sys.argv[2:])
    except Exception as error:
        if isinstance(error, EOFError | ConnectionError):
            watcher.join(timeout=1)  # it exits silently if the parent caused this
        print_crash(error)
    os._exit(1)  # an orderly exit could wait forever for a collective or a KV transfer


def describe_exit(returncode: int) -> str:
    if returncode == -signal.SIGKILL:
        return "was killed (often for lack of memory)"
    return f"died of signal {-returncode}" if returncode < 0 else f"exited with status {returncode}"


def get_exit_reason(returncode: int | None) -> ExitReason | None:
    """The kernel's OOM killer sends SIGKILL."""
    return ExitReason.OUT_OF_MEMORY if returncode == -signal.SIGKILL else None


def print_crash(error: Exception) -> None:
    """Print the traceback of an uncaught `error`, tagged for the operator if memory ran out."""
    # torch, CUDA, NCCL and Triton share no exception class for this, only the phrase.
    if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
        error.add_note(ExitReason.OUT_OF_MEMORY.tag)
    traceback.print_exception(error)


def _exit_on_hangup(parent: socket.socket, clean_up: Callable[[], None]) -> NoReturn:
    poller = select.poll()
    poller.register(parent, select.POLLHUP)
    poller.poll()
    with suppress(OSError):
        clean_up()
    os._exit(1)
