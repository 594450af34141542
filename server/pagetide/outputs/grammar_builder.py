"""The interface through which a parser describes its format as a grammar. inputs/grammar.py implements it."""

from collections.abc import Mapping
from typing import Any, Protocol

ANY_TEXT = "/(?s:.+)/?"


class GrammarBuilder(Protocol):
    """Each method returns an expression in llguidance's Lark syntax."""

    def match_literal(self, text: str) -> str:
        """Match `text`, as a single token if it is one of the tokenizer's added tags."""

    def match_text_through(self, marker: str) -> str:
        """Match any text, up to and including the first `marker`."""

    def match_json(self, schema: str | Mapping[str, Any], label: str, param: str) -> str:
        """Match JSON that satisfies `schema`. An error names `label` and the request field `param`."""
