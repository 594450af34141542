"""Renders a conversation as the prompt that the model was trained on."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pagetide.errors import InvalidRequestError, StartupError
from pagetide.inputs.json_input import read_json
from pagetide.inputs.message_rewrites import (
    REWRITES,
    MessagePart,
    Turn,
    build_dropped_error,
    build_probe,
    find_dropped_parts,
    merge_system_messages,
)
from pagetide.inputs.model_files import read_text
from pagetide.outputs.tool_parsers import FALLBACK_TOOL_PARSER
from pagetide.outputs.tool_parsers.base import ToolParser

Message = Mapping[str, Any]

_CONTINUATION_MARKER = "PAGETIDE_CONTINUES_FROM_HERE"
_MAX_VERIFIED_PROBES = 4096


def find_template(
    override: str | None, directory: Path, tokenizer_config: Mapping[str, Any], name: str = "default"
) -> str | None:
    if override is not None:
        return override if "{{" in override or "{%" in override else read_text(Path(override).expanduser())
    file_name = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
    if (path := directory / file_name).exists():
        return read_text(path)
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get(name)
    return template if name == "default" else None


class ChatTemplate:
    def __init__(self, source: str, special_tokens_map: Mapping[str, str]) -> None:
        # A template is untrusted code, so it runs in a sandbox. These settings are those of transformers.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _encode_json
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has a syntax error at line {error.lineno} ({error.message}): "
                "override it with --chat-template."
            ) from None
        self.source = source
        self._defaults = {**special_tokens_map, "tools": None, "documents": None}
        self._quoted_words = frozenset(re.findall(r"""(?<=['"])[\w-]+(?=['"])""", source))
        self._verified_probes: set[bytes] = set()  # digests of the probes that dropped nothing

    def render_messages(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        tool_parser: type[ToolParser] = FALLBACK_TOOL_PARSER,
    ) -> str:
        """Every message reaches the prompt, or this raises `InvalidRequestError`."""
        if not messages:
            raise InvalidRequestError("messages must contain at least one message.", "messages")
        if continue_final_message and add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        turns = [_normalize_message(message) for message in messages]
        if "developer" not in self._quoted_words:
            turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        if continue_final_message and "tool_calls" in turns[-1]:
            raise InvalidRequestError(
                "continue_final_message cannot continue a message that has tool_calls.",
                "continue_final_message",
            )
        context = {**self._defaults, **(variables or {}), "add_generation_prompt": add_generation_prompt}
        turns = self._preserve_messages(turns, context, tool_parser, keep_last=continue_final_message)
        if continue_final_message:
            turns[-1]["content"] += _CONTINUATION_MARKER
        prompt = self._render_turns(turns, context)
        if not continue_final_message:
            return prompt
        if _CONTINUATION_MARKER not in prompt:
            raise InvalidRequestError("The chat template drops the final message.", "continue_final_message")
        return prompt[: prompt.rindex(_CONTINUATION_MARKER)]

    def _preserve_messages(
        self, turns: list[Turn], context: dict[str, Any], tool_parser: type[ToolParser], *, keep_last: bool
    ) -> list[Turn]:
        """Return `turns`, rewritten only as far as the template needs in order to render them all."""
        final_turns = turns[-1:] if keep_last else []

        def get_rewritable_turns(turns: list[Turn]) -> list[Turn]:
            return turns[:-1] if keep_last else turns

        original = turns
        if (dropped := self._find_dropped_parts(turns, context)) is None:
            # Many templates reject a second system message, which a developer message often is.
            turns = merge_system_messages(get_rewritable_turns(turns), tool_parser) + final_turns
            if turns == original or (dropped := self._find_dropped_parts(turns, context)) is None:
                return original
        if not dropped:
            return turns
        first_turns, first_dropped = turns, dropped
        for kinds, rewrite in REWRITES:
            if any(part.kind in kinds for part in dropped):
                rewritten = rewrite(get_rewritable_turns(turns), tool_parser) + final_turns
                if (still_dropped := self._find_dropped_parts(rewritten, context)) is not None:
                    turns, dropped = rewritten, still_dropped
        if not dropped:
            return turns
        # Rewrites move messages, and the error names an index in the request.
        part = next((part for part in first_dropped if part.kind == dropped[0].kind), first_dropped[0])
        turn = first_turns[part.message_index]
        index = next((index for index, other in enumerate(original) if other is turn), part.message_index)
        raise build_dropped_error(part._replace(message_index=index), turn["role"])

    def _find_dropped_parts(self, turns: list[Turn], context: dict[str, Any]) -> list[MessagePart] | None:
        """Return None if the template rejects `turns`."""
        probe, parts = build_probe(turns, self._quoted_words)
        digest = hashlib.blake2b(repr((probe, context)).encode(), digest_size=16).digest()
        if digest in self._verified_probes:
            return []
        try:
            dropped = find_dropped_parts(parts, self._render_turns(probe, context))
        except InvalidRequestError:
            return None
        if not dropped:
            if len(self._verified_probes) >= _MAX_VERIFIED_PROBES:
                self._verified_probes.clear()
            self._verified_probes.add(digest)
        return dropped

    def _render_turns(self, turns: list[Turn], context: dict[str, Any]) -> str:
        try:
            return self._template.render(context, messages=turns)
        except Exception as error:  # A template is a program, so it can raise any exception.
            raise InvalidRequestError(
                f"The chat template rejected the messages: {error}", "messages"
            ) from None


def _normalize_message(message: Message) -> Turn:
    """Return `message` in the form that chat templates expect."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(
            f"A message must be an object with a role, not {message!r:.80}.", "messages"
        )
    turn = {
        **message,
        "content": extract_text(message.get("content")) or extract_text(message.get("refusal")),
    }
    if turn.get("function_call") and not turn.get("tool_calls"):  # the API's deprecated field
        turn["tool_calls"] = [{"type": "function", "function": turn["function_call"]}]
    if "reasoning" in turn:
        turn.setdefault("reasoning_content", turn["reasoning"])
    if calls := turn.pop("tool_calls", None):  # Llama's template rejects an empty list.
        turn["tool_calls"] = [
            _normalize_call(call) for call in (calls if isinstance(calls, list) else [None])
        ]
    return turn


def _normalize_call(call: Any) -> dict[str, Any]:
    """Decode `arguments`: the API has them as JSON text, and templates apply `tojson`."""
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise InvalidRequestError("tool_calls must be a list of objects that have a function.", "messages")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(InvalidRequestError):  # Truncated arguments are rendered as text.
            arguments = read_json(arguments, "arguments")
    return {**call, "function": {**function, "arguments": arguments}}


def extract_text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        raise InvalidRequestError("A message's content must be a string or a list of text parts.", "messages")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise InvalidRequestError(
                f"A content part needs type 'text' and a text field. Its type is {part.get('type')!r:.80}.",
                "messages",
            )
    return "\n".join(part["text"] for part in content)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _encode_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's built-in filter escapes HTML and sorts keys, which no model saw in training."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(time_format: str) -> str:
    return datetime.now().strftime(time_format)
