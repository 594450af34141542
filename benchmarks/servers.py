"""Starts the servers under test, and suspends each with SIGSTOP except during its trials."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes.util import find_library
from pathlib import Path
from typing import IO, NamedTuple

import httpx
import psutil

from pagetide.bench.client import Target, send_load
from pagetide.bench.responses import RequestRecord
from pagetide.bench.summary import RunSummary, summarize_run
from pagetide.bench.workloads import LoadPattern
from pagetide.errors import StartupError

KV_CACHE_GIB = 4
_MODEL_NAME = "bench"
_COMMON_FLAGS = (
    *("--host", "127.0.0.1", "--served-model-name", _MODEL_NAME),
    *("--max-model-len", "4096"),
)
_STARTUP_TIMEOUT = 1200


class ServerCommand(NamedTuple):
    arguments: tuple[str, ...]
    environment: Mapping[str, str]


def build_pagetide_command(model: Path, *flags: str, **environment: str) -> ServerCommand:
    arguments = sys.executable, "-P", "-m", "pagetide", "serve", str(model), "--device", "cpu"
    return ServerCommand(
        (*arguments, "--dtype", "bfloat16", "--kv-cache-memory-bytes", f"{KV_CACHE_GIB}G", *flags),
        environment,
    )


def build_vllm_command(venv: Path, model: Path, dtype: str, *flags: str) -> ServerCommand:
    if not (tcmalloc := find_library("tcmalloc_minimal")):
        raise StartupError("A fair comparison runs vLLM with tcmalloc: install libtcmalloc-minimal4.")
    environment = {
        "LD_PRELOAD": ":".join([tcmalloc, *map(str, venv.glob("lib/libiomp5.so"))]),
        "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        "VLLM_CPU_KVCACHE_SPACE": str(KV_CACHE_GIB),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return ServerCommand((str(venv / "bin/vllm"), "serve", str(model), "--dtype", dtype, *flags), environment)


class Server:
    def __init__(self, process: psutil.Popen, http: httpx.Client, log: IO[str]) -> None:
        self._process, self._http, self._log = process, http, log
        self._is_suspended = False
        self.startup_seconds = 0.0  # from launch to the first token

    def list_processes(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def send_load(self, load: LoadPattern) -> list[RequestRecord]:
        with self.resume_temporarily():
            records = send_load(Target(self._http.base_url.join("/v1"), _MODEL_NAME), load)
        if failures := summarize_run(records).failures:
            raise self.build_error(f"failed some requests, so the run is invalid: {failures}")
        return records

    def measure_load(self, load: LoadPattern) -> RunSummary:
        return summarize_run(self.send_load(load))

    def build_error(self, problem: str) -> StartupError:
        self._log.seek(0)
        state = (
            "It is running" if (status := self._process.poll()) is None else f"It exited with status {status}"
        )
        return StartupError(f"A server {problem}. {state}, and its log ends:\n{self._log.read()[-6000:]}")

    def get_metric(self, name: str) -> float:
        """The server must not be suspended."""
        lines = self._http.get("/metrics").text.splitlines()
        (value,) = [line.rpartition(" ")[2] for line in lines if line.startswith(name + "{")]
        return float(value)

    @contextmanager
    def resume_temporarily(self) -> Iterator[None]:
        was_suspended = self._is_suspended
        self.set_suspended(False)
        try:
            yield
        finally:
            self.set_suspended(was_suspended)

    def set_suspended(self, is_suspended: bool) -> None:
        self._is_suspended = is_suspended  # The process status lags behind the signal, so it is tracked here.
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGSTOP if is_suspended else signal.SIGCONT)

    def try_generate_token(self) -> bool:
        body = {"model": _MODEL_NAME, "prompt": "Hello", "max_tokens": 1, "temperature": 0}
        with suppress(httpx.TransportError):
            return self._http.post("/v1/completions", json=body).is_success
        return False

    def stop(self) -> None:
        processes = self.list_processes()
        self.set_suspended(False)
        with suppress(psutil.NoSuchProcess):
            self._process.terminate()  # so that it can remove its shared memory
        psutil.wait_procs([self._process], timeout=10)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def run_server(command: ServerCommand) -> Iterator[Server]:
    """Yields a suspended server that has generated its first token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*command.arguments, *_COMMON_FLAGS, "--port", str(port)]
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_STARTUP_TIMEOUT, trust_env=False)
    with http, tempfile.TemporaryFile("a+", errors="replace") as log:
        launch_time = time.perf_counter()
        process = psutil.Popen(
            arguments,
            env={**os.environ, **command.environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Otherwise an exiting shell sends SIGHUP to suspended servers.
        )
        server = Server(process, http, log)
        try:
            while not server.try_generate_token():
                if process.poll() is not None or time.perf_counter() - launch_time > _STARTUP_TIMEOUT:
                    raise server.build_error(f"failed to start with `{' '.join(arguments)}`")
                time.sleep(0.05)
            server.startup_seconds = time.perf_counter() - launch_time
            server.set_suspended(True)
            yield server
        finally:
            server.stop()
