"""Decodes untrusted JSON, with limits on its depth and size."""

from typing import Any

import msgspec

from pagetide.errors import InvalidRequestError

MAX_NESTING = 64
MAX_NODES = 2**18  # arrays, objects and keys: the decoder holds the GIL while it builds them


def read_json(source: str | bytes, label: str, param: str | None = None) -> Any:
    """The result has no NaN or lone surrogate, and is safe to traverse recursively. Errors name `label`."""
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    if _count_bytes(b"[{:", data) > MAX_NODES and _count_bytes(b"[{:", _remove_strings(data)) > MAX_NODES:
        raise InvalidRequestError(f"{label} has more than {MAX_NODES} arrays, objects and keys.", param)
    try:
        value = msgspec.json.decode(data)
        # Skip the traversal for a flat value, such as a long list of token ids.
        if _count_bytes(b"[{", data) <= MAX_NESTING or not _is_too_deep(value):
            return value
    except RecursionError:
        pass
    except ValueError as error:
        raise InvalidRequestError(f"{label} is not valid JSON in UTF-8: {error}.", param) from None
    raise InvalidRequestError(f"{label} is nested more than {MAX_NESTING} levels deep.", param)


def _count_bytes(byte_values: bytes, data: bytes) -> int:
    return sum(map(data.count, byte_values))


def _remove_strings(data: bytes) -> bytes:
    unescaped = data.replace(rb"\\", b"").replace(rb"\"", b"")
    return b"".join(filter(None, unescaped.split(b'"')[::2]))


def _is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return False
    return True
