"""Parses and validates recorded responses, after the timed run has ended."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from pagetide.bench.workloads import Request


@dataclass(slots=True)
class RequestRecord:
    """One request, and the raw chunks of its response with their arrival times."""

    request: Request
    send_time: float
    end_time: float = 0.0
    status: int = 0
    connection_error: str | None = None
    chunk_times: list[float] = field(default_factory=list)
    chunks: list[bytes] = field(default_factory=list)


class InvalidResponseError(Exception):
    """The response is an error, is incomplete, or has other token counts than the request."""


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


def parse_token_times(record: RequestRecord) -> list[float]:
    """Returns the arrival time of each event that carried tokens, or raises `InvalidResponseError`."""
    if record.connection_error:
        raise InvalidResponseError(record.connection_error)
    if record.status != 200:
        raise InvalidResponseError(format_http_error(record.status, b"".join(record.chunks)))
    times: list[float] = []
    usage = None
    for time, event in _parse_events(record):
        if event.error:
            raise InvalidResponseError(f"Error in the stream: {_extract_message(event.error)}")
        usage = event.usage or usage
        # A token's text can be empty, but some servers end with an event that has only `finish_reason`.
        if any(choice.text or not choice.finish_reason or not times for choice in event.choices or ()):
            times.append(time)
    if not times or not usage:
        raise InvalidResponseError(f"The stream ended without {'usage' if times else 'a token'}")
    for kind, actual, expected in (
        ("prompt", usage.prompt_tokens, record.request.prompt_tokens),
        ("output", usage.completion_tokens, record.request.output_tokens),
    ):
        if actual != expected:
            raise InvalidResponseError(f"The server reported {actual} {kind} tokens, expected {expected}")
    return times


def format_http_error(status: int, body: bytes) -> str:
    try:
        error = _decode_event(body).error
    except ValueError:
        error = None
    return f"HTTP {status}: {_extract_message(error or body.decode(errors='replace'))}"


def _extract_message(error: Any) -> str:
    text = str(error.get("message", error) if isinstance(error, dict) else error)[:300]
    return "".join(char if char.isprintable() else " " for char in text).strip().rstrip(".")


def _parse_events(record: RequestRecord) -> Iterator[tuple[float, _Event]]:
    partial_line = b""
    for time, chunk in zip(record.chunk_times, record.chunks, strict=True):
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                try:
                    yield time, _decode_event(data)
                except ValueError as error:
                    raise InvalidResponseError(f"Malformed event: {error}") from None
