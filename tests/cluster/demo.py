"""`make demo`: a service scales up from zero under a burst of traffic, and back to zero."""

import contextlib
import itertools
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from tests.cluster.clients import build_offline_service, create_client
from tests.cluster.kubectl import OPERATOR_NAMESPACE, create_restricted_namespace, install_chart

NAME = "demo"
CLIENTS, MAX_NUM_SEQS, MAX_REPLICAS, IDLE_SECONDS = 16, 3, 3, 5
_TOPICS = ["tides", "lighthouses", "whales", "coral", "storms", "harbours", "icebergs"]
_TIMEOUT_SECONDS = 240


class DemoTimeoutError(Exception):
    pass


class LoadGenerator:
    """Closed-loop clients that never retry."""

    def __init__(self):
        self.states = {}  # of each client that has a request open
        self.tokens = 0
        self.responses, self.failures = [], []
        self._stop = threading.Event()

    def start(self, client):
        for number in range(CLIENTS):
            threading.Thread(target=self._run_client, args=(client, number), daemon=True).start()

    def stop(self):
        self._stop.set()

    def _run_client(self, client, number):
        try:
            for topic in itertools.islice(itertools.cycle(_TOPICS), number, None):
                if self._stop.is_set():
                    return
                self.responses.append(self._send_request(client, number, f"Tell me about {topic}."))
        except Exception as error:
            self.failures.append(error)
        finally:
            self.states.pop(number, None)

    def _send_request(self, client, number, question):
        self.states[number], text = "waiting", ""
        messages = [{"role": "user", "content": question}]
        for chunk in client.chat.completions.create(
            model="smollm2", messages=messages, max_tokens=48, temperature=0.3, stream=True
        ):
            if delta := chunk.choices[0].delta.content:
                self.states[number] = "streaming"
                self.tokens += 1
                text += delta
        return question, text


@dataclass
class Timeline:
    """A row for each phase and replica count. The last one is live."""

    rows: list = field(default_factory=list)
    start_time: float = field(default_factory=time.monotonic)
    _stage: tuple = ()
    _since: tuple = ()  # the time and the tokens at which the last row start_time
    _reason: str = ""

    def record(self, phase, status, load):
        now, ready, desired = time.monotonic(), status["readyReplicas"], status["desiredReplicas"]
        reason = status.get("lastScale", {}).get("reason", "")
        if self._stage != (phase, ready, desired):
            self._stage, self._since = (phase, ready, desired), (now, load.tokens)
            self.rows.append({"note": reason if reason != self._reason else ""})
            self._reason = reason
        states = Counter(list(load.states.values()))
        throughput = (load.tokens - self._since[1]) / max(now - self._since[0], 1)
        self.rows[-1]["cells"] = [
            f"{now - self.start_time:.0f} s",
            phase,
            f"[green]{'● ' * ready}[yellow]{'○ ' * (desired - ready)}" if ready or desired else "[dim]none",
            *(f"{value:.0f}" for value in (states["waiting"], states["streaming"], throughput)),
        ]

    def __rich__(self):
        table = Table(
            Column("Until", justify="right", no_wrap=True),
            Column("Traffic", no_wrap=True),
            Column("Replicas", no_wrap=True),
            *(Column(name, justify="right", no_wrap=True) for name in ("Waiting", "Running", "Tokens/s")),
            Column("Autoscaler", style="cyan"),
            caption="[green]●[/] ready  [yellow]○[/] starting",
            box=None,
        )
        for row in self.rows:
            table.add_row(*row["cells"], Text(row["note"]))
        return table


@contextlib.contextmanager
def show_step(console, title):
    start_time = time.monotonic()
    with console.status(title):
        yield
    console.print(f"{title}... {time.monotonic() - start_time:.0f} s")


def run_demo(namespace, console):
    """Return the load generator, with its responses and failures."""
    service = build_offline_service(
        engine={"maxNumSeqs": MAX_NUM_SEQS, "kvCacheMemoryBytes": 2**27},
        autoscaling={
            "minReplicas": 0,
            "maxReplicas": MAX_REPLICAS,
            "scaleDownDelaySeconds": IDLE_SECONDS,
            "targetQueueDepth": 1,  # Below the burst's queue depth, so no replica is removed during it.
        },
    )
    service["metadata"]["name"] = NAME
    with show_step(console, "Starting an LLMService"):
        namespace.create_models_claim()
        namespace.apply(service)
        client = create_client(namespace, NAME)
    console.print(
        f"\nIt serves SmolLM2-135M on 0 to {MAX_REPLICAS} replicas, which run {MAX_NUM_SEQS} requests each "
        f"and are removed after {IDLE_SECONDS} idle seconds. Once it is at zero, {CLIENTS} clients arrive.\n",
    )
    timeline, load = Timeline(), LoadGenerator()

    def watch_until(phase, until):
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            status = namespace.get_status(NAME)
            timeline.record(phase, status, load)
            live.refresh()
            if until(status) or load.failures:
                return
            time.sleep(0.5)
        raise DemoTimeoutError(f"Timed out after {_TIMEOUT_SECONDS} s in phase {phase!r}.")

    def is_at_zero(status):
        return status["desiredReplicas"] == status["readyReplicas"] == 0

    with client, Live(timeline, console=console, auto_refresh=False) as live:
        watch_until("none", is_at_zero)
        load.start(client)
        watch_until("burst", lambda status: status["readyReplicas"] == status["desiredReplicas"] > 1)
        expected_count = len(load.responses) + CLIENTS
        watch_until("burst", lambda _: len(load.responses) >= expected_count)
        load.stop()
        watch_until("ending", lambda _: not load.states)
        watch_until("none", is_at_zero)
    return load


def main():
    console = Console(highlight=False)
    with show_step(console, "Installing the chart"):
        create_restricted_namespace(OPERATOR_NAMESPACE)
        install_chart()
    namespace = create_restricted_namespace(NAME)
    try:
        load = run_demo(namespace, console)
    except DemoTimeoutError as error:
        sys.exit(f"{namespace.describe()}\n{error} The cluster's state is above.")
    if load.failures:
        sys.exit(f"{len(load.failures)} requests failed. The first: {load.failures[0]!r}")
    question, answer = load.responses[0]
    console.print(
        f"\n{len(load.responses)} responses, and no failure. The first waited for a replica to start:\n\n"
        f"  {question}\n  {' '.join(answer.split())}\n\n"
        "These replicas share this machine's cores, so more of them need not mean more tokens per second.\n"
        "The cluster ends with this command. For a shell beside a new one: make cluster",
        markup=False,
    )


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
