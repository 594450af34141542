"""The Hermes format, which Qwen uses too: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pagetide.outputs.grammar_builder import ANY_TEXT, GrammarBuilder
from pagetide.outputs.tool_parsers.json_calls import JsonToolParser
from pagetide.protocol.tools import Function


class HermesToolParser(JsonToolParser):
    start_tag = "<tool_call>"
    terminator = "</tool_call>"
    tags = (start_tag, terminator)
    arguments_key = "arguments"
    requires_start_tag = True

    @classmethod
    def matches_template(cls, template_source: str) -> bool:
        has_xml_calls = "<function=" in template_source  # Qwen's XML format uses the same outer tags.
        return "tools" in template_source and cls.start_tag in template_source and not has_xml_calls

    @classmethod
    def build_rule(
        cls, grammar: GrammarBuilder, functions: Sequence[Function], *, allow_parallel: bool, allow_text: bool
    ) -> str:
        call_object = cls._build_object_rule(grammar, functions)
        body = rf'"\n" {call_object} "\n" {grammar.match_literal(cls.terminator)}'
        if allow_text:
            call = f"{grammar.match_text_through(cls.start_tag)} {body}"
            return f"({call})* {ANY_TEXT}" if allow_parallel else f"({call} | {ANY_TEXT})"
        call = f"{grammar.match_literal(cls.start_tag)} {body}"
        return rf'{call} ("\n" {call})*' if allow_parallel else call

    @classmethod
    def render_calls(cls, calls: Sequence[Mapping[str, Any]]) -> str:
        return "\n".join(f"{cls.start_tag}\n{cls._render_object(call)}\n{cls.terminator}" for call in calls)
