"""Which keys a schema's compiled grammar allows."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from pagetide.errors import InvalidRequestError
from pagetide.inputs.grammar import Grammar


def build_object(*names, **keywords):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}} | keywords


def build_parent(child, **keywords):
    return {"type": "object", "properties": {"p": child}} | keywords


def compile_schema(schema):
    grammar = Grammar({})
    return grammar.finalize_grammar(grammar.match_json(schema, "The schema", "field"))


A, B, AB, AX = {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"a": 1, "x": 1}
REF = {"$ref": "#/$defs/A"}
DEFS = {"$defs": {"A": build_object("a")}}
REQUIRED_A, REQUIRED_B = build_object("a", required=["a"]), build_object("b", required=["b"])

CASES = {
    "properties": (build_object("a"), [A, {}], [AX]),
    "no properties": ({"type": "object"}, [AX], []),
    "empty properties": (build_object(), [AX], []),
    "additional allowed": (build_object("a", additionalProperties=True), [AX], []),
    "additional schema": (
        build_object("a", additionalProperties=build_object("b")),
        [{"x": B}],
        [{"x": AX}],
    ),
    "minProperties": (build_object("a", required=["a"], minProperties=2), [AX], []),
    "const": (build_object("a", const=AX), [AX], [A]),
    "required only": (build_object("a", required=["b"]), [AB], [A, AB | AX]),
    "patternProperties": (build_object("a", patternProperties={"^b": {}}), [AB], [AX]),
    "nested": (build_parent(build_object("a")), [{"p": A}], [{"p": AX}]),
    "nested free object": (build_parent({"type": "object"}), [{"p": AX}], [AX]),
    "keyword as a name": (build_object("properties", "$ref"), [{"properties": 1, "$ref": 1}], [A]),
    "items": ({"prefixItems": [build_object("b")], "items": build_object("a")}, [[B, A]], [[A], [B, AX]]),
    "$ref": (build_parent(REF) | DEFS, [{"p": A}], [{"p": AX}]),
    "root $ref": ({"type": "object"} | REF | DEFS, [A], [AX]),
    "$ref elsewhere": ({"$ref": "#/components/A", "components": {"A": build_object("a")}}, [A], [AX]),
    "recursive": (build_parent({"$ref": "#"}), [{"p": {"p": {}}}], [{"p": AX}]),
    "recursive union": (
        REF | {"$defs": {"A": build_parent({"anyOf": [REF, {"type": "null"}]})}},
        [{"p": {"p": None}}],
        [{"p": AX}],
    ),
    "anyOf": ({"anyOf": [REQUIRED_A, REQUIRED_B]}, [A, B], [AB, AX]),
    "oneOf": ({"oneOf": [REQUIRED_A, {"type": "null"}]}, [A, None], [AX]),
    "anyOf with shared keys": (
        build_object("a", anyOf=[REQUIRED_B, build_object("x", required=["x"])]),
        [AB, AX],
        [AB | AX, AB | {"y": 1}],
    ),
    "allOf": ({"allOf": [build_object("a"), build_object("b")]}, [AB], [AX]),
    "key order": (
        build_object("x", allOf=[REF, build_object("b")]) | DEFS,
        [{"x": 1, "a": 1, "b": 1}],
        [{"x": 1, "b": 1, "a": 1}],
    ),
    "allOf that allows more": ({"allOf": [build_object("a"), {"additionalProperties": True}]}, [AX], []),
    "nested allOf": (
        {"allOf": [build_parent(build_object("a")), build_parent(build_object("b"))]},
        [{"p": AB}],
        [{"p": AX}],
    ),
    "$ref with siblings": (REF | build_object("b") | DEFS, [AB], [AX]),
    "$ref both extended and alone": (
        {"properties": {"p": {"allOf": [REF, build_object("b")]}, "q": REF}} | DEFS,
        [{"p": AB, "q": A}],
        [{"p": AX}, {"q": AB}],
    ),
}


@pytest.mark.parametrize("schema, allowed, forbidden", CASES.values(), ids=CASES)
def test_grammar_allows_only_declared_keys(schema, allowed, forbidden):
    start = LLMatcher(LLTokenizer("byte"), compile_schema(schema), log_level=0)

    def is_allowed(value):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()

    assert list(filter(is_allowed, allowed + forbidden)) == allowed


@pytest.mark.parametrize(
    "schema", [{"properties": [1]}, {"allOf": 1}, {"$ref": 1}, build_object("a") | {"$ref": "#/missing"}]
)
def test_malformed_schema_is_rejected(schema):
    with pytest.raises(InvalidRequestError, match="cannot be used"):
        compile_schema(schema)


def test_exponential_inlining_is_rejected():
    definitions = {str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(40)}
    with pytest.raises(InvalidRequestError, match="too complex"):
        compile_schema({"$ref": "#/$defs/0", "$defs": definitions | {"40": build_object("a")}})
