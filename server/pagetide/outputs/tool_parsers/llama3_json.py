"""Llama 3's JSON format: `{"name": ..., "parameters": {...}}`, at the start or after `<|python_tag|>`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pagetide.outputs.grammar_builder import GrammarBuilder
from pagetide.outputs.tool_parsers.json_calls import JsonToolParser
from pagetide.protocol.tools import Function


class Llama3JsonToolParser(JsonToolParser):
    start_tag = "<|python_tag|>"
    terminator = ";"
    tags = (start_tag,)
    arguments_key = "parameters"
    requires_start_tag = False

    @classmethod
    def matches_template(cls, template_source: str) -> bool:
        has_xml_calls = "<function=" in template_source
        return "tools" in template_source and "ipython" in template_source and not has_xml_calls

    @classmethod
    def build_rule(
        cls, grammar: GrammarBuilder, functions: Sequence[Function], *, allow_parallel: bool, allow_text: bool
    ) -> str:
        call = cls._build_object_rule(grammar, functions)
        calls = f'{call} ("{cls.terminator} " {call})*' if allow_parallel else call
        return rf"({calls} | /[^{{\s](?s:.*)/)" if allow_text else calls

    @classmethod
    def render_calls(cls, calls: Sequence[Mapping[str, Any]]) -> str:
        return f"{cls.terminator} ".join(map(cls._render_object, calls))
