"""Recovers the tool calls that end a reasoning block which the model never closed."""

from pagetide.outputs.events import ContentText, ReasoningText, TextEvent
from pagetide.outputs.stop_strings import find_partial_match
from pagetide.outputs.tool_parsers.base import ToolParser


class TrailingCallBuffer:
    """Buffers reasoning from a call's start tag, until other text shows that the call does not end it."""

    def __init__(self, parser_class: type[ToolParser]) -> None:
        self._parser_class = parser_class
        self._partial_tag = ""
        self._buffered: list[str] = []
        self._parser: ToolParser | None = None  # has parsed `_buffered`, and found no content in it

    def add_reasoning(self, reasoning: str) -> str:
        """Return the text that is now known to be reasoning."""
        tag = self._parser_class.start_tag
        text = self._partial_tag + reasoning
        end = find_partial_match(text, [tag])
        self._partial_tag = text[end:]
        first, *others = text[:end].split(tag)
        released = self._buffer_text(first)
        for after_tag in others:
            if self._parser is None or self._has_content(tag):
                released += self._release_buffer()
                self._parser = self._parser_class(())
                self._parser.parse_text(tag, is_last=False)
            self._buffered.append(tag)
            released += self._buffer_text(after_tag)
        return released

    def flush_text(self, *, allow_calls: bool) -> list[TextEvent]:
        """Return the buffered text, as content for the tool parser if it consists of complete calls."""
        parser, partial_tag, self._partial_tag = self._parser, self._partial_tag, ""
        if parser is None:
            return [ReasoningText(partial_tag)] if partial_tag else []
        is_call = (
            allow_calls
            and not self._has_content(partial_tag, is_last=True)
            and parser.call_count
            and not parser.has_incomplete_call
        )
        text = self._release_buffer() + partial_tag
        return [ContentText(text) if is_call else ReasoningText(text)]

    def _buffer_text(self, text: str) -> str:
        if self._parser is None:
            return text
        self._buffered.append(text)
        return self._release_buffer() if self._has_content(text) else ""

    def _has_content(self, text: str, *, is_last: bool = False) -> bool:
        assert self._parser is not None
        return any(type(event) is ContentText for event in self._parser.parse_text(text, is_last=is_last))

    def _release_buffer(self) -> str:
        text, self._buffered, self._parser = "".join(self._buffered), [], None
        return text
