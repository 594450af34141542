"""Matches stop strings in streamed text. The result does not depend on chunk boundaries."""

import re
from bisect import bisect_right
from collections.abc import Container, Sequence

from pagetide.outputs.detokenizer import TokenDecoder

_SPECIAL_TOKEN_PATTERN = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_LAST_PRIVATE_CODE_POINT = 0x10FFFD


class StopStringMatcher:
    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = sorted(stops)
        self._include_stop = include_stop
        self._buffer = ""  # a prefix of a stop string
        self.matched_stop: str | None = None

    def add_text(self, text: str, *, can_stop: bool = True, is_last: bool = False) -> str:
        """Return the text that is now known to be output. A match is ignored unless `can_stop`."""
        text = self._buffer + text
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, len(self._buffer) - len(stop) + 1))) >= 0
        ]
        if matches and can_stop:
            end, start = min(matches)  # the match that ends first
            self.matched_stop, self._buffer = text[start:end], ""
            return text[: end if self._include_stop else start]
        end = len(text) if is_last else find_partial_match(text, self._stops)
        self._buffer = text[end:]
        return text[:end]

    def flush(self) -> str:
        text, self._buffer = self._buffer, ""
        return text


class SkippedTokenStops:
    """Lets stop strings match skipped special tokens, by giving each a private-use placeholder character."""

    def __init__(self, stops: Sequence[str], decoder: TokenDecoder, skipped_ids: Container[int]) -> None:
        self.placeholders: dict[int, str] = {}  # by token id
        self.original_stops = {stop: stop for stop in stops}  # by the string to match

        def replace_token(match: re.Match[str]) -> str:
            token_id = decoder.backend.token_to_id(match[0])
            if token_id is None or token_id not in skipped_ids:
                return match[0]
            return self.placeholders.setdefault(
                token_id, chr(_LAST_PRIVATE_CODE_POINT - len(self.placeholders))
            )

        self.original_stops |= {_SPECIAL_TOKEN_PATTERN.sub(replace_token, stop): stop for stop in stops}

    def remove_placeholders(self, text: str) -> str:
        for placeholder in self.placeholders.values():
            text = text.replace(placeholder, "")
        return text


def find_partial_match(text: str, sorted_markers: Sequence[str]) -> int:
    """Return the start of the longest suffix of `text` that is a proper prefix of a marker, or len(text)."""
    max_length = max(map(len, sorted_markers), default=0)
    for start in range(max(0, len(text) - max_length + 1), len(text)):
        suffix = text[start:]
        index = bisect_right(sorted_markers, suffix)
        if index < len(sorted_markers) and sorted_markers[index].startswith(suffix):
            return start
    return len(text)
