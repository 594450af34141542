"""`make soak`: overloads a small local server with valid, invalid and disconnecting clients."""

import argparse
import asyncio
import sys
import time
from collections import Counter
from contextlib import suppress
from statistics import median

import aiohttp
import psutil

from tests.soak.client import COMPLETIONS_PATH, SEEDED_REQUEST, SEND_TIMEOUT, Client, QueueFullError
from tests.support.servers import MODEL, run_server, wait_until

NUM_CLIENTS = 48
MAX_REQUESTS = 1_000_000
REQUEST_TIMEOUT = 180
MAX_GROWTH_MIB = 16
FLAGS = [
    *("--dtype", "float32", "--num-gpu-blocks-override", "16", "--max-num-seqs", "6"),
    *("--max-num-queued-reqs", "6", "--scheduling-policy", "priority", "--send-timeout", str(SEND_TIMEOUT)),
]


class SoakTest:
    def __init__(self, server):
        self._server = server
        self._processes = {"API": psutil.Process(server.process.pid), "engine": server.engine_process}
        self._memory = {name: [] for name in self._processes}
        self._handled = Counter()
        self._num_rejected = 0
        self._errors = Counter()

    async def run(self, seconds, seed):
        server = self._server
        expected_text = server.http.post(COMPLETIONS_PATH, json=SEEDED_REQUEST).json()["choices"][0]["text"]
        deadline = time.monotonic() + seconds
        async with aiohttp.ClientSession(server.url) as session:
            port = server.http.base_url.port
            clients = [
                Client(session, port, seed * NUM_CLIENTS + n, expected_text) for n in range(NUM_CLIENTS)
            ]
            await asyncio.gather(
                self._sample_memory(deadline), *(self._run_client(client, deadline) for client in clients)
            )

    def run_checks(self):
        """Yields (passed, description) for each check."""
        for error, count in self._errors.most_common(10):
            yield False, f"{count} times, {error}"
        handled = ", ".join(f"{count} {kind}" for kind, count in self._handled.most_common())
        yield bool(handled), f"{self._handled.total()} requests were handled correctly: {handled}"
        yield (
            self._num_rejected > 0,
            f"{self._num_rejected} requests were rejected because the queue was full",
        )
        server = self._server
        if server.process.poll() is not None:
            yield False, f"The server exited:\n{server.log}"
            return
        for name, samples in self._memory.items():
            quarter = max(len(samples) // 4, 1)  # The first quarter is warm-up.
            baseline = median(samples[quarter : 2 * quarter] or samples)
            final = median(samples[-quarter:])
            description = f"{baseline:.0f} MiB in the second quarter and {final:.0f} MiB in the last"
            yield final - baseline <= MAX_GROWTH_MIB, f"The {name} process used {description}"
        preemptions = server.get_metric("vllm:num_preemptions_total")
        yield preemptions > 0, f"{preemptions:.0f} sequences were preempted"
        aborts = server.get_metric("vllm:request_success_total", finished_reason="abort")
        yield aborts > 0, f"{aborts:.0f} sequences were aborted"
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        with suppress(AssertionError):
            wait_until(lambda: not any(map(server.get_metric, gauges)), "the last aborts")
        for gauge in gauges:
            yield server.get_metric(gauge) == 0, f"{gauge} ended at {server.get_metric(gauge):g}"
        error_lines = [line for line in server.log.splitlines() if "ERROR" in line or "Traceback" in line]
        yield (
            not error_lines,
            f"The log has {len(error_lines)} errors" + f":\n{server.log}" * bool(error_lines),
        )

    def _should_continue(self, deadline):
        num_requests = self._handled.total() + self._num_rejected + self._errors.total()
        return time.monotonic() < deadline and num_requests < MAX_REQUESTS and not self._server.process.poll()

    async def _run_client(self, client, deadline):
        while self._should_continue(deadline):
            scenario = client.choose_scenario()
            try:
                await asyncio.wait_for(scenario(), REQUEST_TIMEOUT)
                self._handled[scenario.__name__] += 1
            except QueueFullError:
                self._num_rejected += 1
                await asyncio.sleep(1)
            except Exception as error:
                self._errors[f"{scenario.__name__}: {error!r}"] += 1

    async def _sample_memory(self, deadline):
        with suppress(psutil.NoSuchProcess):
            while self._should_continue(deadline):
                for name, process in self._processes.items():
                    self._memory[name].append(process.memory_info().rss / 2**20)
                await asyncio.sleep(1)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 0.1 <= args.minutes <= 24 * 60:
        parser.error("--minutes must be from 0.1 to 1440")
    with run_server(*FLAGS, model=args.model) as server:
        print(f"{NUM_CLIENTS} clients for {args.minutes:g} minutes, against {' '.join(FLAGS)}", flush=True)
        soak = SoakTest(server)
        asyncio.run(soak.run(args.minutes * 60, args.seed))
        checks = list(soak.run_checks())
    for passed, description in checks:
        print("ok    " if passed else "FAILED", description)
    failed = not all(passed for passed, _ in checks)
    print("The soak test failed." if failed else "The soak test passed.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
