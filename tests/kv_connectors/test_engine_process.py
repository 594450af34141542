"""The engine process and its loop, with a fake engine."""

import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from pagetide.config.engine import EngineConfig
from pagetide.config.kv_transfer import KVTransferConfig
from pagetide.engine.process import EngineLoop
from pagetide.kv_connectors.base import KVConnector
from pagetide.protocol.engine import EngineStats, NewSequence, StepResult, TokenParams
from pagetide.protocol.engine_channel import Commands, LoadModel, StartupResult, Update, serialize_request
from pagetide.protocol.framing import encode_message, read_message

pytestmark = pytest.mark.unit

# The real process, with an engine that raises while a connector's thread waits for the engine's thread.
FAILING_ENGINE_SCRIPT = """
import runpy, sys, types
from concurrent.futures import ThreadPoolExecutor
from pagetide.kv_connectors.base import EngineCallQueue

def Engine(*_, **__):
    ThreadPoolExecutor().submit(EngineCallQueue().call_on_engine_thread, print)
    raise {error_type}("the device faulted")

sys.modules["nixl"] = None
sys.modules["pagetide.engine.core"] = types.SimpleNamespace(Engine=Engine)
runpy.run_module("pagetide.engine.process", run_name="__main__")
"""


class FakeEngine:
    """Each sequence takes two steps of one token."""

    info = SimpleNamespace(max_num_seqs=2)

    def __init__(self):
        self.num_waiting = self.num_running = 0
        self.added_ids = []
        self.has_added = threading.Event()

    @property
    def has_work(self):
        return self.num_waiting + self.num_running > 0

    def add_sequence(self, sequence):
        self.num_waiting += 1
        self.added_ids.append(sequence.id)
        self.has_added.set()

    def abort_sequence(self, sequence_id):
        pass

    def get_stats(self):
        return EngineStats(self.num_running, self.num_waiting)

    def step(self):
        num_tokens = self.num_running + self.num_waiting
        self.num_running, self.num_waiting = self.num_waiting, 0
        return StepResult([], num_tokens)


class HoldingConnector(KVConnector):
    """Holds every sequence until another thread calls `release_sequences`."""

    def __init__(self):
        super().__init__()
        self._held, self._is_released = {}, threading.Event()

    def add_request(self, sequences):
        self._held |= {each.id: each for each in sequences}
        return []

    def abort_sequence(self, sequence_id):
        del self._held[sequence_id]

    def run_between_steps(self):
        super().run_between_steps()
        return [self._held.pop(each) for each in list(self._held) if self._is_released.is_set()]

    def release_sequences(self):
        self._call_queue.call_on_engine_thread(self._is_released.set)


@contextmanager
def run_loop(engine, connector, max_batch_wait=0):
    """Yield the API process's socket."""
    api_socket, engine_socket = socket.socketpair()

    def run_until_closed():
        with engine_socket, suppress(ConnectionError):
            EngineLoop(engine, connector, engine_socket, max_batch_wait).run_forever()

    threading.Thread(target=run_until_closed, daemon=True).start()
    with api_socket:
        api_socket.settimeout(30)
        yield api_socket


@contextmanager
def run_failing_process(kv_transfer_config, error_type="RuntimeError"):
    api_socket, engine_socket = socket.socketpair()
    script = FAILING_ENGINE_SCRIPT.format(error_type=error_type)
    command = [sys.executable, "-c", script, str(engine_socket.fileno()), "0"]
    options = {"stderr": subprocess.PIPE, "pass_fds": [engine_socket.fileno()]}
    with api_socket, engine_socket, subprocess.Popen(command, **options) as process:
        api_socket.settimeout(20)
        api_socket.sendall(encode_message(LoadModel(EngineConfig(model="any"), kv_transfer_config)))
        try:
            yield process, api_socket
        finally:
            process.kill()


def create_request(*sequence_ids):
    return serialize_request([NewSequence(each, [1], TokenParams(max_tokens=2)) for each in sequence_ids])


@pytest.mark.parametrize(("max_batch_wait", "num_requests"), [(3600, 2), (0.01, 1)], ids=["full", "timeout"])
def test_batch_wait_applies_only_to_an_idle_engine(max_batch_wait, num_requests):
    engine = FakeEngine()
    with run_loop(engine, KVConnector(), max_batch_wait) as api_socket:
        for sequence_id in range(num_requests):
            api_socket.sendall(encode_message(Commands([create_request(sequence_id)])))
            assert engine.has_added.wait(30)
        updates = [read_message(api_socket.recv, Update) for _ in range(2)]
    assert [update.step.num_batched_tokens for update in updates] == [num_requests, num_requests]


def test_connector_holds_sequences_receives_aborts_and_wakes_an_idle_loop():
    engine, connector = FakeEngine(), HoldingConnector()
    with run_loop(engine, connector) as api_socket:
        api_socket.sendall(encode_message(Commands([create_request(1, 2, 3)], abort=[2])))
        assert read_message(api_socket.recv, Update).num_new_requests == 1
        assert engine.added_ids == []
        threading.Thread(target=connector.release_sequences, daemon=True).start()
        assert read_message(api_socket.recv, Update).step.num_batched_tokens == 2
    assert engine.added_ids == [1, 3]


@pytest.mark.parametrize("error_type", ["RuntimeError", "EOFError"])
def test_engine_error_during_a_transfer_exits_with_the_traceback(error_type):
    with run_failing_process(KVTransferConfig(), error_type) as (process, _):
        assert process.wait(timeout=20) == 1
        assert b"the device faulted" in process.stderr.read()


def test_missing_nixl_is_reported_before_the_model_loads():
    with run_failing_process(KVTransferConfig(kv_role="decode", kv_peer=("127.0.0.1",))) as (_, api_socket):
        assert "requires NIXL" in read_message(api_socket.recv, StartupResult).outcome
