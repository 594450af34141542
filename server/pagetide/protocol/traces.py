"""Reads production request traces: Azure's CSV and Mooncake's JSONL. Needs only the standard library."""

import codecs
import csv
import json
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from pagetide.errors import StartupError

TRACE_BLOCK_TOKENS = 512
MAX_TOKENS = 10_000_000

_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE_FIELDS = ("timestamp", "input_length", "output_length")
# Counts are integers: a separator before three digits groups thousands, and one before zeros is decimal.
_COUNT_PATTERN = re.compile(r"([1-9]\d{0,2}(?:[,.'\u2019\s]\d{3}){1,2}|\d{1,9})(?:[.,]00?)?")
_TIMESTAMP_PATTERN = re.compile(
    r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4}),?[T\s]+(\d{1,2})(:\d\d:\d\d(?:[.,]\d+)?)\s*([AP]M)?"
    r"\s*(?:UTC|(Z|[-+][\d:]+))?",
    re.IGNORECASE,
)


class TraceError(StartupError):
    """The file is not a trace, or has an invalid row."""


class TraceRequest(NamedTuple):
    arrival: float  # seconds after the first request
    prompt_tokens: int
    output_tokens: int
    # Ids of the prompt's leading blocks of `TRACE_BLOCK_TOKENS` tokens. Equal ids mean equal tokens.
    block_ids: tuple[int, ...] = ()


class _CsvRow(NamedTuple):
    line_number: int
    timestamp: str
    context_tokens: str
    generated_tokens: str


def read_trace(path: Path) -> list[TraceRequest]:
    """Returns the requests sorted by arrival."""
    try:
        text = _decode_text(path.read_bytes())
        parse = _parse_mooncake if text.lstrip().startswith("{") else _parse_azure
        requests = sorted(parse(text.split("\n")), key=lambda request: request.arrival)
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}.") from None
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None
    if not requests:
        raise TraceError(f"{path} contains no requests.")
    return [request._replace(arrival=request.arrival - requests[0].arrival) for request in requests]


def _decode_text(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # a spreadsheet's "Unicode text"
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_mooncake(lines: list[str]) -> Iterator[TraceRequest]:
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            time, prompt, output = (row[name] for name in _MOONCAKE_FIELDS)
        except KeyError as error:
            raise TraceError(f"line {line_number} is missing {error}.") from None
        except ValueError, TypeError, RecursionError:
            raise TraceError(
                f"line {line_number} is not one JSON object. Write one object per line."
            ) from None
        if type(time) not in (int, float) or not abs(time) < 1e15:
            raise TraceError(f"line {line_number}: timestamp is {time!r}, not a number of milliseconds.")
        block_ids = row.get("hash_ids") or []
        if not isinstance(block_ids, list) or any(
            type(block_id) is not int or block_id < 0 for block_id in block_ids
        ):
            raise TraceError(f"line {line_number}: hash_ids must be a list of non-negative integers.")
        prompt_tokens = _parse_count(str(prompt), _MOONCAKE_FIELDS[1], line_number)
        output_tokens = _parse_count(str(output), _MOONCAKE_FIELDS[2], line_number)
        num_blocks = math.ceil(prompt_tokens / TRACE_BLOCK_TOKENS)
        yield TraceRequest(time / 1000, prompt_tokens, output_tokens, tuple(block_ids[:num_blocks]))


def _parse_azure(lines: list[str]) -> Iterator[TraceRequest]:
    rows = list(_parse_csv_rows(lines))
    arrivals = _parse_arrivals({row.line_number: row.timestamp for row in rows})
    for arrival, row in zip(arrivals, rows, strict=True):
        prompt_tokens = _parse_count(row.context_tokens, _AZURE_COLUMNS[1], row.line_number)
        output_tokens = _parse_count(row.generated_tokens, _AZURE_COLUMNS[2], row.line_number)
        yield TraceRequest(arrival, prompt_tokens, output_tokens)


def _parse_csv_rows(lines: list[str]) -> Iterator[_CsvRow]:
    start, delimiter, header = _find_header(lines)
    columns = [header.index(name.lower()) for name in _AZURE_COLUMNS]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = start
    try:
        for row in reader:
            line_number, cells = start + reader.line_num, [cell.strip() for cell in row]
            if not any(cells) or _normalize_names(cells) == header:
                continue
            if len(cells) <= max(columns) or any(cells[len(header) :]):
                raise TraceError(
                    f"line {line_number} has {len(cells)} cells, and the header has {len(header)}."
                )
            yield _CsvRow(line_number, *(cells[column] for column in columns))
    except csv.Error as error:
        raise TraceError(f"line {line_number + 1} is not CSV ({error}). Check its quotes.") from None


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Returns the header's line number, delimiter and column names. A title may precede it."""
    for line_number, line in enumerate(lines[:100], 1):
        for delimiter in ",;\t|":
            header = _normalize_names(line.split(delimiter))
            if all(header.count(name.lower()) == 1 for name in _AZURE_COLUMNS):
                return line_number, delimiter, header
    raise TraceError(
        f"no header has the columns {', '.join(_AZURE_COLUMNS)} once each. Save the trace as UTF-8 CSV with "
        f"those columns, or as JSON lines with {', '.join(_MOONCAKE_FIELDS)}."
    )


def _normalize_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).lower() for cell in cells]


def _parse_count(text: str, name: str, line_number: int) -> int:
    match = _COUNT_PATTERN.fullmatch(text)
    if match and 1 <= (count := int(re.sub(r"\D", "", match[1]))) <= MAX_TOKENS:
        return count
    raise TraceError(f"line {line_number}: {name} is {text[:40]!r}, not an integer from 1 to {MAX_TOKENS:,}.")


def _parse_arrivals(times: dict[int, str]) -> list[float]:
    """Returns seconds after the first row. A date like 01/02 is an error only if the order changes those."""
    candidates, invalid_lines = [], []
    for day_first in (False, True):
        timestamps: list[datetime] = []
        for line_number, text in times.items():
            try:
                timestamps.append(_parse_timestamp(text, day_first))
            except ValueError:
                invalid_lines.append(line_number)
                break
        else:
            candidates.append([(timestamp - timestamps[0]).total_seconds() for timestamp in timestamps])
    hint = "Format the column like 2023-11-16 18:17:03.979, with the date and seconds."
    if not candidates:
        raise TraceError(
            f"line {max(invalid_lines)}: TIMESTAMP is {times[max(invalid_lines)][:40]!r}. {hint}"
        )
    for (line_number, text), first, last in zip(times.items(), candidates[0], candidates[-1], strict=True):
        if first != last:
            raise TraceError(
                f"line {line_number}: {text!r} is ambiguous: the day or the month could be first. {hint}"
            )
    return candidates[0]


def _parse_timestamp(text: str, day_first: bool) -> datetime:
    if not (match := _TIMESTAMP_PATTERN.fullmatch(text)):
        raise ValueError(text)
    year, month, day, hour = map(int, match.groups()[:4])
    if len(match[1]) < 4:
        month, day, year = (month, year, day) if day_first else (year, month, day)
        year += 2000 * (year < 100)
    if match[6]:
        hour = hour % 12 + 12 * (match[6].upper() == "PM")
    timestamp = datetime.fromisoformat(f"{year:04}-{month:02}-{day:02} {hour:02}{match[5]}{match[7] or ''}")
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
