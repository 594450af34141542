"""Runs a real `pagetide serve` or `pagetide route` for a test."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGETIDE = (sys.executable, "-P", "-m", "pagetide")


def wait_until(condition, description="a condition", timeout=30, poll_interval=0.01):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"Timed out after {timeout} s waiting for {description}: {result!r}"
        )
        time.sleep(poll_interval)
    return result


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def engine_process(self):
        children = wait_until(psutil.Process(self.process.pid).children, "the engine's process")
        return min(children, key=psutil.Process.create_time)  # Later children check grammars.

    def wait_until_ready(self):
        self.wait_until_listening()
        self.http.get("/ready").raise_for_status()

    def wait_until_listening(self):
        def find_url():
            assert self.process.poll() is None, f"The server exited:\n{self.log}"
            return re.search(r"(?:Serving .*|Routing) at (http://\S+)\n", self.log)

        # Long enough for a download and a first compilation of the kernels.
        self.url = wait_until(find_url, "the server to start", timeout=600)[1]
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def get_metric(self, name, **labels):
        """Return the value of the only sample that matches `name` and `labels`."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        (value,) = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value


def run_server(*flags, model=MODEL, command=PAGETIDE, **options):
    """Run a `Server` on a free loopback port. `command` may name another installation's `pagetide`."""
    return _run_process([*command, "serve", str(model), "--port", "0", *flags], **options)


def run_router(*flags, command=PAGETIDE, **options):
    return _run_process([*command, "route", "--port", "0", *flags], **options)


@contextmanager
def _run_process(arguments, *, wait=True, **popen_options):
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, **popen_options)
        try:
            server = Server(process, Path(log.name))
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.kill()  # The engine's process exits when its parent does.
            process.wait()
