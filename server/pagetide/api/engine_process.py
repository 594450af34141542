"""Starts and stops the engine process."""

import subprocess
from contextlib import suppress
from typing import Self

from pagetide.errors import ExitReason, StartupError
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.engine_channel import LoadModel, StartConnector, StartupResult
from pagetide.protocol.exit_reasons import decode_startup_error
from pagetide.protocol.framing import encode_message, read_message
from pagetide.subprocesses import ChildProcess, describe_exit, get_exit_reason

_EXIT_TIMEOUT = 5  # seconds
_RANK_EXIT_TIMEOUT = 1


class EngineProcess:
    """The child starts importing torch at once, before it receives `LoadModel`."""

    def __init__(self, max_batch_wait: float) -> None:
        self._process = ChildProcess("pagetide.engine.process", max_batch_wait)
        # The event loop closes this duplicate. The child runs on, so that `__exit__` can list its ranks.
        self.socket = self._process.socket.dup()
        self.kv_transfer_params = ""  # Set by `wait_until_ready`, on a prefill server.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        import psutil  # Imported late, so that it does not delay the child's start.

        ranks = psutil.Process(self._process.pid).children() if self._process.poll() is None else []
        self._process.kill()  # It has no state to save.
        self._process.wait()
        self._process.socket.close()
        self.socket.close()
        # The other ranks clean up and exit by themselves. One that has hung would keep its GPU.
        _exited, hung_ranks = psutil.wait_procs(ranks, _RANK_EXIT_TIMEOUT)
        for rank in hung_ranks:
            with suppress(psutil.NoSuchProcess):
                rank.kill()

    def send_message(self, message: LoadModel | StartConnector) -> None:
        with suppress(ConnectionError):  # `wait_until_ready` reports the exit.
            self.socket.sendall(encode_message(message))

    def wait_until_ready(self) -> EngineInfo:
        try:
            result = read_message(self.socket.recv, StartupResult)
        except ConnectionError:
            message = f"The engine {self.describe_exit()} while starting."
            raise StartupError(message, reason=self.exit_reason) from None
        if isinstance(result.outcome, str):
            raise decode_startup_error(result.outcome)
        self.kv_transfer_params = result.kv_transfer_params
        return result.outcome

    @property
    def exit_reason(self) -> ExitReason | None:
        return get_exit_reason(self._process.returncode)

    def describe_exit(self) -> str:
        try:
            return describe_exit(self._process.wait(_EXIT_TIMEOUT))
        except subprocess.TimeoutExpired:
            return "stopped responding"
