"""The control messages between a KV producer and a KV consumer. Each transfer has its own connection.

    producer  `PROTOCOL_VERSION`, then its `Handshake`
    consumer  the prefix cache keys of the blocks that it lacks
    producer  the block ids for the longest leading run of those keys, which it has now pinned
    consumer  true, once NIXL has read the blocks
    producer  true, which proves that they stayed pinned throughout

A key covers the cache salt and every token up to its block's end.
"""

import socket
import time
from typing import NamedTuple, Self

import msgspec

from pagetide.protocol.framing import FramingError, encode_message, read_message

# A Pagetide 0.3.0 consumer reads lines of JSON. The newline makes it fail at once, and not at its timeout.
PROTOCOL_VERSION = "pagetide-kv/2\n"
MAX_MESSAGE_BYTES = 2**24


class TransferError(Exception):
    """The consumer logs the message, and falls back to local prefill."""


class IncompatiblePeerError(TransferError):
    """The peer's blocks or messages cannot be used here."""


class MemoryRegion(NamedTuple):
    """One tensor of the KV cache."""

    address: int
    block_bytes: int
    device_index: int


class Handshake(msgspec.Struct):
    engine_id: str  # Random at each start. A request names its producer by this, never by an address.
    fingerprint: str  # of the weights, the quantization method and Pagetide's version
    kv_layout: str
    agent_metadata: bytes  # NIXL's
    regions: list[MemoryRegion]

    def check_compatibility(self, remote: Handshake) -> None:
        if remote.fingerprint != self.fingerprint:
            raise IncompatiblePeerError(
                f"fingerprint mismatch (local={self.fingerprint}, remote={remote.fingerprint})"
            )
        if remote.kv_layout != self.kv_layout:
            raise IncompatiblePeerError(
                "KV layout mismatch "
                "(both servers need the same --dtype, --kv-cache-dtype, --block-size and device type)"
            )


class Connection:
    """Every operation must finish by `deadline`, on the monotonic clock. Raises OSError or TransferError."""

    def __init__(self, peer_socket: socket.socket, deadline: float) -> None:
        self.deadline = deadline
        self._socket = peer_socket

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def send_handshake(self, handshake: Handshake) -> None:
        # One write, since Nagle's algorithm would delay a second.
        self._write_bytes(encode_message(PROTOCOL_VERSION) + encode_message(handshake))

    def receive_handshake(self) -> Handshake:
        try:
            version = read_message(self._read_bytes, str, MAX_MESSAGE_BYTES)
        except FramingError:
            version = "unknown"  # 0.3.0 sends JSON, whose first bytes read as a size over the limit.
        if version != PROTOCOL_VERSION:
            raise IncompatiblePeerError(
                f"protocol version mismatch (local={PROTOCOL_VERSION.strip()}, remote={version.strip():.40})"
            )
        return self.receive_message(Handshake)

    def send_message(self, message: object) -> None:
        self._write_bytes(encode_message(message))

    def receive_message[Message](self, message_type: type[Message]) -> Message:
        try:
            return read_message(self._read_bytes, message_type, MAX_MESSAGE_BYTES)
        except FramingError as error:
            raise TransferError(str(error)) from None

    def _write_bytes(self, data: bytes) -> None:
        self._socket.settimeout(check_deadline(self.deadline))
        self._socket.sendall(data)

    def _read_bytes(self, max_bytes: int) -> bytes:
        self._socket.settimeout(check_deadline(self.deadline))
        return self._socket.recv(max_bytes)


def check_deadline(deadline: float) -> float:
    """Return the seconds that remain, or raise TransferError if none do."""
    if (remaining_seconds := deadline - time.monotonic()) <= 0:
        raise TransferError("timed out (--kv-transfer-timeout)")
    return remaining_seconds
