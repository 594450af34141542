"""Reads a request's headers and body, and enforces their limits."""

import asyncio
import codecs
import uuid
from collections.abc import AsyncIterable, Callable, Mapping, Sequence

from pagetide.http.errors import ApiError
from pagetide.protocol.endpoints import JSON_MEDIA_TYPE

MAX_REQUEST_ID_LENGTH = 256  # Every streamed chunk repeats the id.


def get_request_id(headers: Mapping[str, str]) -> str:
    request_id = headers.get("X-Request-Id") or uuid.uuid4().hex
    if len(request_id) > MAX_REQUEST_ID_LENGTH:
        raise ApiError(400, f"X-Request-Id may have at most {MAX_REQUEST_ID_LENGTH} characters.")
    return request_id


async def read_body(
    headers: Mapping[str, str],
    chunks: AsyncIterable[bytes],
    max_bytes: int,
    *,
    media_type: str = JSON_MEDIA_TYPE,
    timeout: float | None = None,
    on_chunk: Callable[[int], None] | None = None,
) -> bytes:
    """Return the body without a BOM. `on_chunk` gets each chunk's size, and can raise to stop the read."""
    # Browsers let any page post a form or plain text, even to a server on loopback.
    if headers.get("Content-Type", "").partition(";")[0].strip().lower() != media_type:
        raise ApiError(400, f"The body must be sent as Content-Type: {media_type}.")
    check_body_size(int(headers.get("Content-Length", 0)), max_bytes)
    body = bytearray()
    try:
        async with asyncio.timeout(timeout):
            async for chunk in chunks:
                body += chunk
                check_body_size(len(body), max_bytes)
                if on_chunk:
                    on_chunk(len(chunk))
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {timeout:g} s (--send-timeout).") from None
    return bytes(body).removeprefix(codecs.BOM_UTF8)


def check_body_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise ApiError(413, f"The body may have at most {max_bytes} bytes (--max-body-bytes).")


def check_model(name: str | None, served_names: Sequence[str]) -> None:
    if name and name not in served_names:
        names = format_model_names(served_names)
        raise ApiError(404, f"The model {name!r:.200} is not served here. Served models: {names}.", "model")


def format_model_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
