"""The base of the formats in which a tool call is a JSON object with a name and arguments.

Arguments are streamed as the model writes them. Text that proves not to be a call is content, without the
surrounding tags.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pagetide.outputs.events import ContentText, OutputEvent, ToolCallArguments
from pagetide.outputs.grammar_builder import GrammarBuilder
from pagetide.outputs.stop_strings import find_partial_match
from pagetide.outputs.tool_parsers.base import ToolParser
from pagetide.protocol.tools import Function

_ARGUMENT_KEYS = ("arguments", "parameters")
_SEPARATORS = ",;]} \t\r\n"  # Models write these after a call's object, including an extra brace.
_EMPTY_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(slots=True)
class _ObjectScanner:
    """Tracks the nesting of an incomplete JSON object."""

    characters: list[str] = field(default_factory=list)
    depth: int = 0
    in_string: bool = False
    is_escaped: bool = False
    child_count: int = 0
    is_call: bool = False  # Its ToolCallStart has been emitted.

    def add_character(self, character: str) -> None:
        self.characters.append(character)
        if self.is_escaped:
            self.is_escaped = False
        elif character == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self.is_escaped = character == "\\"
        elif character == "{":
            self.depth += 1
            self.child_count += self.depth == 2
        elif character == "}":
            self.depth -= 1

    def decode_fields(self, suffix: str = "") -> dict[str, Any]:
        """Decode the text so far, completed by `suffix`. Return {} if that is not valid JSON."""
        try:
            return json.loads("".join(self.characters) + suffix, strict=False)
        except ValueError, RecursionError:
            return {}


class JsonToolParser(ToolParser):
    """A state machine. Each `_scan_*` state consumes `_buffer`, and returns False if it needs more input."""

    terminator: ClassVar[str]  # follows a call's object, unless the model omits it
    arguments_key: ClassVar[str]
    requires_start_tag: ClassVar[bool]  # If False, an untagged object that starts the output may be a call.

    def __init__(self, functions: Sequence[Function], *, is_forced: bool = False) -> None:
        super().__init__(functions, is_forced=is_forced)
        self._function_names = {function.name for function in functions}
        self._state: Callable[[], bool] = (
            self._scan_content if self.requires_start_tag else self._scan_before_object
        )
        self._active_tags = [self.start_tag]  # sorted
        self._expects_call = is_forced  # A tag or the grammar shows that the next object is a call.
        self._buffer = ""
        self._object_prefix = ""  # precedes the object, and is content if the object is not a call
        self._object = _ObjectScanner()
        self._has_markup = is_forced
        self._in_arguments = self._has_content = False
        self._is_last = self._is_truncated = False
        self._events: list[OutputEvent] = []

    @classmethod
    def _build_object_rule(cls, grammar: GrammarBuilder, functions: Sequence[Function]) -> str:
        """Return a Lark expression for the JSON object of a call to any of `functions`."""
        alternatives = []
        for function in functions:
            schema = {"type": "object"} | (function.parameters or _EMPTY_PARAMETERS)
            arguments = grammar.match_json(schema, f"The schema of tool {function.name!r}", "tools")
            # One literal per JSON token: the lexer never backtracks, and JSON content may share the prefix.
            prefix = ["{", '"name"', ": ", json.dumps(function.name), ", ", f'"{cls.arguments_key}"', ": "]
            alternatives.append(" ".join([*map(json.dumps, prefix), arguments, '"}"']))
        return f"({' | '.join(alternatives)})"

    @classmethod
    def _render_object(cls, call: Mapping[str, Any]) -> str:
        fields = {"name": call.get("name"), cls.arguments_key: call["arguments"]}
        return json.dumps(fields, ensure_ascii=False, default=str)

    def parse_text(self, text: str, *, is_last: bool, is_truncated: bool = False) -> list[OutputEvent]:
        self._buffer += text
        self._is_last, self._is_truncated, self._events = is_last, is_truncated, []
        while self._state():
            pass
        return self._events

    def _scan_content(self) -> bool:
        text = self._buffer
        if matches := [(start, tag) for tag in self._active_tags if (start := text.find(tag)) >= 0]:
            start, tag = min(matches)
            self._emit_content(content := text[:start].rstrip())
            self._object_prefix, self._buffer = text[len(content) : start], text[start + len(tag) :]
            self._state = self._scan_after_start_tag if tag == self.start_tag else self._scan_content
            return True
        # Trailing whitespace stays buffered too, because whitespace next to a call is not content.
        if not self._is_last or (self._is_truncated and self._has_markup):
            text = text[: find_partial_match(text, self._active_tags)].rstrip()
        elif self._has_markup:
            text = text.rstrip()
        self._emit_content(text)
        self._buffer = self._buffer[len(text) :]
        return False

    def _scan_after_start_tag(self) -> bool:
        body = self._buffer.lstrip()
        if not body and not self._is_last:
            return False
        starts_line = "\n" in self._buffer[: len(self._buffer) - len(body)]
        if self.requires_start_tag and self._has_content and not starts_line and body[:1] not in "{[":
            self._emit_content(self._object_prefix + self.start_tag)  # The content only mentions the tag.
            self._state = self._scan_content
            return True
        self._expects_call = self._has_markup = True
        self._object_prefix = self._object_prefix if self._has_content else ""
        self._buffer, self._state = body, self._scan_before_object
        self._active_tags = sorted(self.tags)
        return True

    def _scan_before_object(self) -> bool:
        remainder = self._buffer.lstrip().removeprefix("[").lstrip()  # Calls may be in a JSON array.
        if not remainder and not self._is_last:
            return False
        if remainder.startswith("{"):
            self._object_prefix += self._buffer[: -len(remainder)]
            self._buffer, self._object, self._state = remainder, _ObjectScanner(), self._scan_object
        else:
            self._fall_back_to_content("")
        return True

    def _scan_object(self) -> bool:
        scanner, arguments, consumed_count, is_closed = self._object, [], 0, False
        for character in self._buffer:
            if is_closed := character == "<" and not scanner.in_string:  # a tag after a missing brace
                break
            consumed_count += 1
            had_children = scanner.child_count
            scanner.add_character(character)
            if scanner.child_count and not had_children:
                fields = scanner.decode_fields("}}")
                last_key = next(reversed(fields), None)
                self._in_arguments = last_key in _ARGUMENT_KEYS and self._try_start_call(fields)
            if self._in_arguments:
                # Models write unescaped newlines in strings, which JSON parsers reject.
                is_control = scanner.in_string and character < " "
                arguments.append(json.dumps(character)[1:-1] if is_control else character)
                self._in_arguments = scanner.depth > 1
            if is_closed := not scanner.depth:
                break
        self._buffer = self._buffer[consumed_count:]
        if arguments:
            self._events.append(ToolCallArguments("".join(arguments), self.call_count - 1))
        if not is_closed and not self._is_last:
            return False
        self._finish_object(is_truncated=self._is_truncated and not is_closed)
        return True

    def _finish_object(self, *, is_truncated: bool) -> None:
        scanner = self._object
        self.has_incomplete_call |= self._in_arguments
        self._in_arguments = False
        if not scanner.is_call and is_truncated and self._expects_call:
            self.has_incomplete_call = True
        elif not scanner.is_call:  # It has no arguments, or its name follows them.
            fields = {} if is_truncated else scanner.decode_fields("}" if scanner.depth else "")
            if isinstance(fields.get("function"), dict):  # the OpenAI API's representation
                fields = fields["function"]
            if not self._try_start_call(fields):
                self._fall_back_to_content("".join(scanner.characters))
                return
            arguments = fields.get("arguments") or fields.get("parameters") or {}
            if not (isinstance(arguments, str) and _is_valid_unicode(arguments)):
                arguments = json.dumps(arguments)
            self._events.append(ToolCallArguments(arguments, self.call_count - 1))
        self._object_prefix, self._state = "", self._scan_after_object

    def _scan_after_object(self) -> bool:
        remainder = self._buffer.lstrip(_SEPARATORS)
        if self.terminator.startswith(remainder) and not self._is_last:
            return False
        if remainder.startswith("{"):  # another call, with no tags of its own
            self._object_prefix, self._buffer, self._state = "", remainder, self._scan_before_object
            return True
        if self._is_last and self.terminator.startswith(remainder):
            self._buffer = ""
        separators = self._buffer[: len(self._buffer) - len(remainder)]
        self._buffer = self._buffer[len(separators.rstrip()) :]
        self._state = self._scan_content
        return True

    def _try_start_call(self, fields: dict[str, Any]) -> bool:
        name = fields.get("name")
        if not isinstance(name, str) or not _is_valid_unicode(name):
            return False
        # Without a tag, only a declared function name distinguishes a call from JSON content.
        if not self._expects_call and name not in self._function_names:
            return False
        self._events.append(self._start_call(name))
        self._object.is_call = self._has_markup = True
        return True

    def _fall_back_to_content(self, object_text: str) -> None:
        text = self._object_prefix + object_text
        self._emit_content(content := text.rstrip())
        self._buffer = text[len(content) :] + self._buffer
        self._object_prefix, self._state = "", self._scan_content

    def _emit_content(self, text: str) -> None:
        if text:
            self._events.append(ContentText(text))
            self._has_content = True


def _is_valid_unicode(text: str) -> bool:
    """A JSON escape can produce a lone surrogate, which a UTF-8 response cannot contain."""
    return not any("\ud800" <= character <= "\udfff" for character in text)
