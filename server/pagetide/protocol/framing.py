"""Length-prefixed MessagePack, for the engine channel and for connections between KV peers."""

from collections.abc import Callable

import msgspec

_HEADER_BYTES = 4  # the body's size, big-endian
_encoder = msgspec.msgpack.Encoder()


class FramingError(Exception):
    """A message is too large, or is not of the expected type."""


def encode_message(message: object) -> bytes:
    body = _encoder.encode(message)
    return len(body).to_bytes(_HEADER_BYTES) + body


def read_message[Message](
    recv: Callable[[int], bytes], message_type: type[Message], max_bytes: int | None = None
) -> Message:
    """Block until one message arrives, and read nothing past it. Raises ConnectionError at end of stream."""
    size = int.from_bytes(_read_exactly(recv, _HEADER_BYTES))
    if max_bytes is not None and size > max_bytes:
        raise FramingError(f"message of {size} bytes exceeds the limit of {max_bytes}")
    try:
        return msgspec.msgpack.decode(_read_exactly(recv, size), type=message_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FramingError(f"malformed message ({error})") from None


class MessageDecoder[Message]:
    """Splits a trusted byte stream into messages of one type, for a reader that must not block."""

    def __init__(self, message_type: type[Message]) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= (end := _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES])):
            messages.append(self._decoder.decode(buffer[_HEADER_BYTES:end]))
            del buffer[:end]
        return messages


def _read_exactly(recv: Callable[[int], bytes], size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (chunk := recv(size - len(data))):
            raise ConnectionResetError("the peer closed the connection")
        data += chunk
    return data
