"""Detects what a chat template would drop from a conversation, and rewrites the messages so that it cannot.

A probe is the conversation with a numeric marker in place of each text. What is dropped has no marker in
the rendered probe. Text that a template strips by its content, such as earlier reasoning, is not detected.
"""

import re
from collections.abc import Callable, Container
from itertools import groupby
from typing import Any, NamedTuple

from pagetide.errors import InvalidRequestError
from pagetide.outputs.tool_parsers.base import ToolParser

Turn = dict[str, Any]

_STANDARD_ROLES = ("system", "user", "assistant", "tool")
_MARKER = "90817{:07}71809"  # digits survive any filter that escapes or changes case
_MARKER_PATTERN = re.compile(r"90817(\d{7})71809")


class MessagePart(NamedTuple):
    message_index: int
    kind: str  # "tool_calls", "text_with_calls", or else the message's role


def build_probe(turns: list[Turn], template_roles: Container[str]) -> tuple[list[Turn], list[MessagePart]]:
    """Return the probe, and the part that each of its markers stands for."""
    parts: list[MessagePart] = []

    def add_marker(index: int, kind: str) -> str:
        parts.append(MessagePart(index, kind))
        return _MARKER.format(len(parts) - 1)

    probe = []
    for index, turn in enumerate(turns):
        role, marked = turn["role"], dict(turn)
        if role not in _STANDARD_ROLES and role not in template_roles:
            marked["role"] = add_marker(index, role)
        if turn["content"] and not turn["content"].isspace():
            has_calls = "tool_calls" in turn and role == "assistant"
            marked["content"] = add_marker(index, "text_with_calls" if has_calls else role)
        if "tool_calls" in turn:
            marked["tool_calls"] = []
            for call in turn["tool_calls"]:
                marker = add_marker(index, "tool_calls")
                arguments = marker if isinstance(call["function"]["arguments"], str) else {"key": marker}
                marked["tool_calls"].append(call | {"function": call["function"] | {"arguments": arguments}})
        probe.append(marked)
    return probe, parts


def find_dropped_parts(parts: list[MessagePart], rendered_probe: str) -> list[MessagePart]:
    rendered = set(map(int, _MARKER_PATTERN.findall(rendered_probe)))
    return [part for index, part in enumerate(parts) if index not in rendered]


def merge_system_messages(turns: list[Turn], _: type[ToolParser]) -> list[Turn]:
    texts = [turn["content"] for turn in turns if turn["role"] in ("system", "developer")]
    others = [turn for turn in turns if turn["role"] not in ("system", "developer")]
    return [{"role": "system", "content": _join_texts(*texts)}, *others] if texts else turns


def _move_system_to_user(turns: list[Turn], _: type[ToolParser]) -> list[Turn]:
    if len(turns) < 2 or (turns[0]["role"], turns[1]["role"]) != ("system", "user"):
        return turns
    system, user, *others = turns
    return [user | {"content": _join_texts(system["content"], user["content"])}, *others]


def _rename_function_role(turns: list[Turn], _: type[ToolParser]) -> list[Turn]:
    return [turn | {"role": "tool"} if turn["role"] == "function" else turn for turn in turns]


def _split_text_from_calls(turns: list[Turn], _: type[ToolParser]) -> list[Turn]:
    result = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"].strip():
            result += [{"role": turn["role"], "content": turn["content"]}, turn | {"content": ""}]
        else:
            result.append(turn)
    return result


def _inline_calls(turns: list[Turn], tool_parser: type[ToolParser]) -> list[Turn]:
    """Render each call into its message's content, in the format that the grammar enforces."""

    result = []
    for turn in map(dict, turns):
        calls = tool_parser.render_calls([call["function"] for call in turn.pop("tool_calls", ())])
        result.append(turn | {"content": _join_texts(turn["content"], calls)})
    return result


def _move_results_to_user(turns: list[Turn], _: type[ToolParser]) -> list[Turn]:
    result: list[Turn] = []
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            texts = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in group)
            result.append({"role": "user", "content": "\n".join(texts)})
        else:
            result += group
    return result


def _inline_calls_and_results(turns: list[Turn], tool_parser: type[ToolParser]) -> list[Turn]:
    return _move_results_to_user(_inline_calls(turns, tool_parser), tool_parser)


def _join_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


# In order of preference, each with the kinds of dropped part that it can restore.
REWRITES: list[tuple[set[str], Callable[[list[Turn], type[ToolParser]], list[Turn]]]] = [
    ({"system", "developer"}, merge_system_messages),
    ({"system"}, _move_system_to_user),
    ({"function"}, _rename_function_role),
    ({"text_with_calls"}, _split_text_from_calls),
    ({"tool_calls"}, _inline_calls),
    ({"tool"}, _move_results_to_user),
    ({"text_with_calls", "tool_calls", "tool"}, _inline_calls_and_results),
]


def build_dropped_error(part: MessagePart, role: str) -> InvalidRequestError:
    field = ".tool_calls" if part.kind == "tool_calls" else ""
    return InvalidRequestError(
        f"The chat template would drop messages[{part.message_index}]{field} (role {role!r:.80}) from the "
        "prompt. Change the message's role or position, or start the server with another --chat-template.",
        "messages",
    )
