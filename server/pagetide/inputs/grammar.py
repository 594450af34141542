"""Builds the llguidance grammar that constrains one request's entire output."""

import json
from collections.abc import Mapping
from typing import Any

from pagetide.errors import InvalidRequestError
from pagetide.inputs.grammar_check import MAX_CPU_SECONDS, TooComplexError, validate_grammars
from pagetide.inputs.json_input import read_json
from pagetide.inputs.json_schema import forbid_undeclared_keys
from pagetide.outputs.grammar_builder import ANY_TEXT, GrammarBuilder
from pagetide.sampling_params import StructuredOutputsParams

MAX_GRAMMAR_BYTES = 256 * 1024

# If arbitrary whitespace were allowed, a model could generate it until max_tokens.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammar(GrammarBuilder):
    """User input goes into separate subgrammars, and is never interpolated into the top-level grammar."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        self._tag_ids = tag_ids
        self._rules: list[str] = []
        self._byte_count = 0
        self._subgrammars: list[dict[str, Any]] = []
        self._sources: list[tuple[str, str]] = []  # each subgrammar's label and request field, for errors

    def match_literal(self, text: str) -> str:
        # To llguidance, a token such as `</think>` does not match its own text.
        token_id = self._tag_ids.get(text)
        return json.dumps(text) if token_id is None else f"<[{token_id}]>"

    def match_text_through(self, marker: str) -> str:
        if marker in self._tag_ids:
            return f"{ANY_TEXT} {self.match_literal(marker)}"
        name = f"through_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: /(?s:.*)/ {self.match_literal(marker)}")
        return name

    def match_json(self, schema: str | Mapping[str, Any], label: str, param: str) -> str:
        schema = read_json(schema if isinstance(schema, str) else json.dumps(schema), label, param)
        if not isinstance(schema, dict):
            raise InvalidRequestError(f"{label} must be a JSON object.", param)
        try:
            schema = forbid_undeclared_keys(schema)
        except TooComplexError:
            raise _build_too_complex_error(param) from None
        return self._add_subgrammar({"json_schema": {"x-guidance": _JSON_OPTIONS} | schema}, label, param)

    def match_structured_output(self, params: StructuredOutputsParams, param: str) -> str:
        from llguidance import regex_to_lark
        from llguidance.gbnf_to_lark import any_to_lark

        if params.regex is not None:
            label, lark = "The regex", f"start: /{regex_to_lark(params.regex, 'dw')}/"
        elif params.choice is not None:
            label, lark = "The choice", "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, params.choice))
        elif params.grammar is not None:
            _check_size(len(params.grammar), param)
            try:
                label, lark = "The grammar", any_to_lark(params.grammar)
            except Exception as error:  # llguidance raises no more specific type.
                message = f"The grammar is neither Lark nor GBNF: {error!s:.300}"
                raise InvalidRequestError(message, param) from None
        else:
            schema = {"type": "object"} if params.json_schema is None else params.json_schema
            return self.match_json(schema, "The JSON schema", param)
        return self._add_subgrammar({"lark_grammar": lark}, label, param)

    def finalize_grammar(self, start_rule: str, cache_salt: str = "") -> str:
        """Return the serialized grammar. Validation can take seconds."""
        top_level = {"lark_grammar": "\n".join([f"start: {start_rule}", *self._rules])}
        grammar = _serialize_grammars(top_level, *self._subgrammars)
        _, param = self._sources[0]
        _check_size(len(grammar), param)
        try:
            errors = validate_grammars(tuple(map(_serialize_grammars, self._subgrammars)), cache_salt)
        except TooComplexError:
            raise _build_too_complex_error(param) from None
        for error, (label, param) in zip(errors, self._sources, strict=True):
            if error:
                raise InvalidRequestError(f"{label} cannot be used: {error}", param)
        return grammar

    def _add_subgrammar(self, subgrammar: dict[str, Any], label: str, param: str) -> str:
        name = f"part_{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, **subgrammar})
        self._sources.append((label, param))
        # Check the size now, so that no more schemas are rewritten for a request that must fail.
        self._byte_count += len(_serialize_grammars(subgrammar))
        _check_size(self._byte_count, param)
        return f"@{name}"


def _serialize_grammars(*grammars: Mapping[str, Any]) -> str:
    return json.dumps({"grammars": grammars}, separators=(",", ":"))


def _build_too_complex_error(param: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The grammar or schema is too complex: compilation exceeded {MAX_CPU_SECONDS} seconds of CPU time, "
        "the memory limit or the recursion limit.",
        param,
    )


def _check_size(byte_count: int, param: str) -> None:
    if byte_count > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(f"A grammar or schema may have at most {MAX_GRAMMAR_BYTES} bytes.", param)
