"""Starts servers and routers that run concurrently, each pinned to its cores."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import httpx
import numpy as np
import psutil

from benchmarks.context import Row
from pagetide.bench.client import Target, send_load
from pagetide.bench.responses import RequestRecord
from pagetide.bench.summary import summarize_run
from pagetide.bench.workloads import LoadPattern
from pagetide.config.http import KEY_VARIABLES
from pagetide.errors import StartupError


class PinnedProcess(NamedTuple):
    url: str
    handle: psutil.Popen

    def get_metric(self, name: str) -> float:
        text = httpx.get(f"{self.url}/metrics", trust_env=False).text
        return float(re.findall(rf"^{name}{{.*}} (.*)", text, re.MULTILINE)[0])

    def send_load(self, load: LoadPattern) -> list[RequestRecord]:
        records = send_load(Target(httpx.URL(f"{self.url}/v1")), load)
        if failures := summarize_run(records).failures:
            raise StartupError(f"Some requests failed, so the run is invalid: {failures}")
        return records


def compare_latency(direct: PinnedProcess, routed: PinnedProcess, load: LoadPattern) -> list[Row]:
    """Interleaves the two paths, so that drift in the machine's speed affects both equally."""
    ttfts_by_path: dict[str, list[float]] = {"direct": [], "routed": []}
    for _ in range(10):
        for ttfts, target in zip(ttfts_by_path.values(), (direct, routed), strict=True):
            ttfts += [1000 * (record.chunk_times[0] - record.send_time) for record in target.send_load(load)]
    return [
        {"path": path, "ttft_p50_ms": np.median(ttfts), "ttft_p99_ms": np.percentile(ttfts, 99)}
        for path, ttfts in ttfts_by_path.items()
    ]


@contextmanager
def run_pinned(module: str, *arguments: str, cores: list[int]) -> Iterator[PinnedProcess]:
    """The module must log the URL that it listens on."""
    environment = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    command = ["taskset", "--cpu-list", ",".join(map(str, cores)), sys.executable, "-m", module, *arguments]
    with tempfile.TemporaryFile("a+") as log:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        try:
            while not (match := re.search(r" at (http://\S+)\n", _read_log(log))):
                if process.poll() is not None:
                    raise StartupError(f"`{' '.join(command)}` failed to start:\n{_read_log(log)}")
                time.sleep(0.05)
            yield PinnedProcess(match[1], process)
        finally:
            process.kill()
            process.wait()


def _read_log(log: IO[str]) -> str:
    log.seek(0)
    return log.read()


@contextmanager
def run_router(backends: list[PinnedProcess], cores: list[int]) -> Iterator[PinnedProcess]:
    urls = [backend.url for backend in backends]
    with run_pinned("pagetide", "route", "--port", "0", "--backend", *urls, cores=cores) as process:
        while process.get_metric("pagetide_router_backends") < len(backends):
            time.sleep(0.05)
        yield process
