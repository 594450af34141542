"""Parses a chat choice's text into ordered events, through its reasoning parser and its tool parser."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pagetide.outputs.events import (
    ContentText,
    OutputEvent,
    ReasoningText,
    TextEvent,
    ToolCallArguments,
    ToolCallStart,
)
from pagetide.outputs.grammar_builder import GrammarBuilder
from pagetide.outputs.reasoning_parsers.base import ReasoningParser, ReasoningState
from pagetide.outputs.stop_strings import StopStringMatcher
from pagetide.outputs.tool_parsers.base import ToolParser
from pagetide.outputs.trailing_calls import TrailingCallBuffer
from pagetide.protocol.tools import Function


@dataclass(frozen=True, kw_only=True)
class ChatOutputSpec:
    """What the output for one conversation may contain, and in which formats."""

    reasoning_parser: type[ReasoningParser] | None  # None if the output cannot contain reasoning
    reasoning_state: ReasoningState
    tool_parser: type[ToolParser]
    functions: Sequence[Function]  # those that the model may call
    tool_choice: Literal["auto", "required", "named"]
    allow_parallel_calls: bool

    @property
    def needs_parser(self) -> bool:
        return bool(self.reasoning_parser or self.functions)

    @property
    def reasoning_tags(self) -> tuple[str, ...]:
        return self.reasoning_parser.tags if self.reasoning_parser else ()

    @property
    def call_tags(self) -> tuple[str, ...]:
        return self.tool_parser.tags if self.functions else ()

    def build_rule(self, grammar: GrammarBuilder, content_rule: str | None) -> str | None:
        """Return the Lark expression for the entire output. For either rule, None means unconstrained."""
        rule, is_forced = content_rule, self.tool_choice != "auto"
        if is_forced or (self.functions and rule) or any(function.strict for function in self.functions):
            calls = self.tool_parser.build_rule(
                grammar,
                self.functions,
                allow_parallel=self.allow_parallel_calls,
                allow_text=not is_forced and not rule,
            )
            rule = f"({rule} | {calls})" if rule and not is_forced else calls
        if rule and self.reasoning_parser:
            return f"{self.reasoning_parser.build_rule(grammar, self.reasoning_state)} {rule}"
        return rule


class ChatOutputParser:
    """Parses one choice's output.

    Stop strings match in content and in call arguments. They match markup only if they contain a full tag.
    """

    def __init__(
        self, spec: ChatOutputSpec, stops: Sequence[str] = (), *, include_stop: bool = False
    ) -> None:
        self.matched_stop: str | None = None
        self._spec = spec
        self._reasoning_parser = (
            spec.reasoning_parser(spec.reasoning_state) if spec.reasoning_parser else None
        )
        self._tool_parser: ToolParser | None = None
        self._trailing_calls: TrailingCallBuffer | None = None
        if spec.functions:
            self._tool_parser = spec.tool_parser(spec.functions, is_forced=spec.tool_choice != "auto")
            self._trailing_calls = TrailingCallBuffer(spec.tool_parser)
        self._call_index: int | None = None  # of the text in `_text_stops`; None for content
        self._has_call = self._is_call_stopped = self._is_finished = False

        def build_matcher(selected: set[str]) -> StopStringMatcher | None:
            return StopStringMatcher(list(selected), include_stop=include_stop) if selected else None

        with_reasoning_tag = {stop for stop in stops if any(tag in stop for tag in spec.reasoning_tags)}
        with_call_tag = {stop for stop in stops if any(tag in stop for tag in spec.call_tags)}
        self._reasoning_tag_stops = build_matcher(with_reasoning_tag)
        self._call_tag_stops = build_matcher(with_call_tag)
        self._text_stops = build_matcher(set(stops) - with_reasoning_tag - with_call_tag)

    def parse_text(
        self, text: str, *, is_last: bool, is_truncated: bool = False, can_stop: bool = True
    ) -> list[OutputEvent]:
        """`is_truncated` means that the model did not end the output itself."""
        if self._is_finished:
            return []
        if stops := self._reasoning_tag_stops:
            text = stops.add_text(text, can_stop=can_stop, is_last=is_last)
            if stops.matched_stop:
                self.matched_stop, is_last, is_truncated = stops.matched_stop, True, True
        events: list[OutputEvent] = []
        if (parser := self._reasoning_parser) and parser.state is not ReasoningState.FINISHED:
            for event in self._split_reasoning(parser, text, is_last, is_truncated):
                if self._is_finished:
                    break
                if type(event) is ReasoningText:
                    events.append(event)
                else:
                    events += self._parse_content(event.text, False, False, can_stop)
            if not is_last or self._is_finished:
                return events
            text = ""
        return events + self._parse_content(text, is_last, is_truncated, can_stop)

    def resolve_finish_reason(self, finish_reason: str | None) -> str | None:
        if finish_reason != "stop" or not self._tool_parser or not self._has_call:
            return finish_reason
        if self._is_call_stopped or self._tool_parser.has_incomplete_call:
            return "length"
        return "stop" if self._spec.tool_choice == "named" else "tool_calls"

    def _split_reasoning(
        self, parser: ReasoningParser, text: str, is_last: bool, is_truncated: bool
    ) -> list[TextEvent]:
        """Return reasoning and unparsed content. Calls that end an unclosed reasoning block are content."""
        parsed = parser.parse_text(text, is_last=is_last)
        if not (buffer := self._trailing_calls):
            return parsed
        events: list[TextEvent] = []
        for event in parsed:
            if type(event) is ContentText:
                events += *buffer.flush_text(allow_calls=False), event
            elif reasoning := buffer.add_reasoning(event.text):
                events.append(ReasoningText(reasoning))
        is_reasoning = parser.state is ReasoningState.IN_PROGRESS
        if is_last or not is_reasoning:
            events += buffer.flush_text(allow_calls=is_reasoning and not is_truncated)
        return events

    def _parse_content(
        self, text: str, is_last: bool, is_truncated: bool, can_stop: bool
    ) -> list[OutputEvent]:
        if stops := self._call_tag_stops:
            text = stops.add_text(text, can_stop=can_stop, is_last=is_last)
            if stops.matched_stop:
                self.matched_stop, is_last, is_truncated = stops.matched_stop, True, False
        self._is_finished = is_last
        if self._tool_parser:
            events = self._tool_parser.parse_text(text, is_last=is_last, is_truncated=is_truncated)
            if not self._spec.allow_parallel_calls:
                events = [event for event in events if not _get_call_index(event)]
        else:
            events = [ContentText(text)] if text else []
        if self._text_stops:
            events = self._apply_stop_strings(self._text_stops, events, is_last, can_stop)
        if not self._has_call and self._tool_parser and self._tool_parser.call_count:
            self._has_call = any(type(event) is ToolCallStart for event in events)
        return events

    def _apply_stop_strings(
        self, stops: StopStringMatcher, events: list[OutputEvent], is_last: bool, can_stop: bool
    ) -> list[OutputEvent]:
        """Return the events that precede the first stop string. A match cannot span a call's boundary."""
        result: list[OutputEvent] = []
        for event in events:
            if (call_index := _get_call_index(event)) != self._call_index:
                self._append_text(result, stops.flush())
                self._call_index = call_index
            if isinstance(event, ToolCallStart):
                result.append(event)
                continue
            self._append_text(result, stops.add_text(event.text, can_stop=can_stop))
            if stops.matched_stop:
                self.matched_stop, self._is_finished = stops.matched_stop, True
                self._is_call_stopped = call_index is not None
                break
        if is_last:
            self._append_text(result, stops.flush())
        return result

    def _append_text(self, events: list[OutputEvent], text: str) -> None:
        if text:
            index = self._call_index
            events.append(ContentText(text) if index is None else ToolCallArguments(text, index))


def _get_call_index(event: OutputEvent) -> int | None:
    return getattr(event, "call_index", None)
