"""A prefill server's connector. A computed prompt is only cached: its blocks are pinned just for a read."""

import logging
import socket
import threading
import time
from contextlib import suppress

from pagetide.engine.kv_cache.block_transfer import BlockTransfer
from pagetide.kv_connectors.base import KVConnector
from pagetide.kv_connectors.nixl.agent import NixlAgent
from pagetide.kv_connectors.nixl.protocol import Connection, TransferError

logger = logging.getLogger(__name__)

_ACCEPT_RETRY_DELAY = 1  # seconds


class KVProducer(KVConnector):
    def __init__(
        self, blocks: BlockTransfer, agent: NixlAgent, listener: socket.socket, timeout: float
    ) -> None:
        super().__init__()
        self.kv_transfer_params = agent.handshake.engine_id
        self._blocks, self._timeout = blocks, timeout
        blocks.enable_export()
        self._agent = agent  # It serves reads for as long as it is referenced.
        threading.Thread(
            target=self._accept_forever, args=[listener], name="kv-producer", daemon=True
        ).start()

    def _accept_forever(self, listener: socket.socket) -> None:
        while True:
            try:
                peer_socket, _ = listener.accept()
            except OSError as error:
                logger.warning("Cannot accept a connection from a KV consumer: %s.", error)
                time.sleep(_ACCEPT_RETRY_DELAY)
            else:
                connection = Connection(peer_socket, time.monotonic() + self._timeout)
                threading.Thread(target=self._serve_transfer, args=[connection], daemon=True).start()

    def _serve_transfer(self, connection: Connection) -> None:
        """The consumer logs any failure."""
        with suppress(OSError, TransferError), connection:
            connection.send_handshake(self._agent.handshake)
            keys = connection.receive_message(list[bytes])
            block_ids = self._call_queue.call_on_engine_thread(self._blocks.pin_blocks, keys)
            try:
                connection.send_message(block_ids)
                connection.send_message(connection.receive_message(bool))
            finally:
                self._call_queue.call_on_engine_thread(self._blocks.unpin_blocks, block_ids)
