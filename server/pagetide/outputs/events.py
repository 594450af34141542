"""A choice's output as typed events, in the order in which the model wrote them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from msgspec import Struct, structs

from pagetide.outputs.logprobs import Logprobs


class ReasoningText(Struct, gc=False):
    text: str


class ContentText(Struct, gc=False):
    text: str


class ToolCallStart(Struct, gc=False):
    call_index: int
    id: str
    name: str


class ToolCallArguments(Struct, gc=False):
    """A fragment of the JSON arguments of the call that started last."""

    text: str
    call_index: int


type TextEvent = ReasoningText | ContentText
type OutputEvent = TextEvent | ToolCallStart | ToolCallArguments


class Delta(Struct):
    """A choice's output since the previous delta.

    Adjacent events differ in type and none has empty text, so a token may produce no event.
    """

    events: list[OutputEvent]
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[Logprobs] | None = None


@dataclass(slots=True)
class ToolCall:
    """The part of a tool call that is in one delta. Only a call's first part has `id` and `name`."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class FoldedOutput(Struct):
    """Events grouped by type, for an API that has one field for each."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]


def merge_events(events: Iterable[OutputEvent]) -> list[OutputEvent]:
    """Concatenate each run of text events of one type."""
    merged: list[OutputEvent] = []
    for event_type, group in groupby(events, type):
        run: list[Any] = list(group)
        if event_type is ToolCallStart or len(run) == 1:
            merged += run
        else:
            merged.append(structs.replace(run[0], text="".join(event.text for event in run)))
    return merged


def fold_events(events: Iterable[OutputEvent]) -> FoldedOutput:
    text = reasoning = ""
    calls: list[ToolCall] = []
    for event in events:
        if type(event) is ContentText:
            text += event.text
        elif type(event) is ReasoningText:
            reasoning += event.text
        elif type(event) is ToolCallStart:
            calls.append(ToolCall(event.call_index, event.id, event.name))
        elif type(event) is ToolCallArguments:
            if calls:
                calls[-1].arguments += event.text
            else:
                calls.append(ToolCall(event.call_index, arguments=event.text))
    return FoldedOutput(text, reasoning, calls)
