"""The engine process: apply the API process's commands, run a step, send an update, and repeat."""

import gc
import logging
import os
import select
import socket
import threading
import time
from typing import TYPE_CHECKING, NoReturn

from pagetide.errors import StartupError
from pagetide.protocol.engine import StepResult
from pagetide.protocol.engine_channel import (
    Commands,
    LoadModel,
    StartConnector,
    StartupResult,
    Update,
    deserialize_request,
)
from pagetide.protocol.exit_reasons import encode_startup_error
from pagetide.protocol.framing import MessageDecoder, encode_message, read_message
from pagetide.subprocesses import run_child

if TYPE_CHECKING:
    from pagetide.engine.core import Engine
    from pagetide.kv_connectors.base import KVConnector

logger = logging.getLogger(__name__)

_RECV_BYTES = 2**16


def main(api_socket: socket.socket, max_batch_wait: str) -> None:
    gc.disable()  # Importing torch creates many objects and little garbage.
    from pagetide.engine.core import Engine
    from pagetide.kv_connectors import select_connector

    gc.freeze()
    gc.enable()
    has_started = threading.Event()

    def exit_on_rank_failure(cause: str) -> None:
        """Runs on another thread, so that it works while this one is idle or waits for the dead rank."""
        try:
            if has_started.is_set():
                logger.error(cause)
            else:
                api_socket.sendall(encode_message(StartupResult(cause)))
        finally:
            os._exit(1)

    load = read_message(api_socket.recv, LoadModel)
    try:
        start_connector = select_connector(load.kv_transfer_config)
        engine = Engine(load.engine_config, on_failure=exit_on_rank_failure)
        connector = start_connector(engine, read_message(api_socket.recv, StartConnector).fingerprint)
    except StartupError as error:
        api_socket.sendall(encode_message(StartupResult(encode_startup_error(error))))
        return
    gc.freeze()
    has_started.set()
    api_socket.sendall(encode_message(StartupResult(engine.info, connector.kv_transfer_params)))
    EngineLoop(engine, connector, api_socket, float(max_batch_wait)).run_forever()


class EngineLoop:
    def __init__(
        self, engine: Engine, connector: KVConnector, api_socket: socket.socket, max_batch_wait: float
    ) -> None:
        """An idle engine waits up to `max_batch_wait` seconds for its first batch to fill."""
        self._engine, self._connector = engine, connector
        self._socket, self._decoder = api_socket, MessageDecoder(Commands)
        self._max_batch_wait = max_batch_wait

    def run_forever(self) -> NoReturn:
        """Raises ConnectionError when the API process closes its socket."""
        engine, connector = self._engine, self._connector
        while True:
            if was_idle := not engine.has_work:
                select.select([self._socket.fileno(), connector.fileno()], [], [])
            num_new_requests = self._apply_commands()
            for sequence in connector.run_between_steps():
                engine.add_sequence(sequence)
            if was_idle and self._max_batch_wait:
                num_new_requests += self._wait_for_batch()
            # An abort that leaves no work also sends an update, which keeps the gauges current.
            step = engine.step() if engine.has_work else StepResult()
            self._socket.sendall(encode_message(Update(step, engine.get_stats(), num_new_requests)))

    def _apply_commands(self) -> int:
        """Apply every command that has arrived, and return the number of new requests."""
        num_new_requests = 0
        for commands in self._receive_commands():
            num_new_requests += len(commands.add)
            for request in commands.add:
                for sequence in self._connector.add_request(deserialize_request(request)):
                    self._engine.add_sequence(sequence)
            for sequence_id in commands.abort:
                self._connector.abort_sequence(sequence_id)
                self._engine.abort_sequence(sequence_id)
        return num_new_requests

    def _receive_commands(self) -> list[Commands]:
        messages: list[Commands] = []
        try:
            while data := self._socket.recv(_RECV_BYTES, socket.MSG_DONTWAIT):
                messages += self._decoder.feed(data)
        except BlockingIOError:
            return messages
        raise ConnectionResetError("the API process closed the connection")

    def _wait_for_batch(self) -> int:
        """Apply commands until the batch is full or the wait expires. Returns the number of new requests."""
        engine, num_new_requests = self._engine, 0
        deadline = time.monotonic() + self._max_batch_wait
        while 0 < engine.get_stats().num_waiting < engine.info.max_num_seqs:
            timeout = deadline - time.monotonic()
            if timeout <= 0 or not select.select([self._socket], [], [], timeout)[0]:
                break
            num_new_requests += self._apply_commands()
        return num_new_requests


if __name__ == "__main__":
    run_child(main)
