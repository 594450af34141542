"""Restricts a JSON schema's objects to the keys that it declares.

JSON Schema allows undeclared keys by default, and a model that may write them invents them.
"""

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from pagetide.inputs.grammar_check import TooComplexError

Schema = dict[str, Any]

_MAX_VISITS = 200_000  # inlining `$ref`s can take exponential time

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_ITEM_KEYWORDS = ("items", "prefixItems", "additionalItems")
_VALUE_KEYWORDS = ("patternProperties", "additionalProperties")
# Each of these can admit or require a key that `properties` and `required` do not name.
_OPEN_KEYWORDS = ("additionalProperties", "unevaluatedProperties", "propertyNames", "const", "enum")
_STRUCTURE_KEYWORDS = {"properties", "required", "minProperties"}.union(
    _ITEM_KEYWORDS, _VALUE_KEYWORDS, _OPEN_KEYWORDS
)


def forbid_undeclared_keys(schema: Schema) -> Schema:
    """Return a copy with `additionalProperties: false` on each object that declares keys and no others."""
    try:
        return _SchemaRewriter(schema).rewrite_schema(schema, [])
    except RecursionError:
        raise TooComplexError from None
    except LookupError, TypeError, ValueError, AttributeError:
        return schema  # It is malformed, or extends a `$ref` that is not a JSON pointer: llguidance decides.


class _SchemaRewriter:
    """A subschema's peers are the others that apply to the same value, whose keys it must allow too."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._visit_count = 0
        self._inlined_refs: list[str] = []

    def rewrite_schema(self, schema: Any, peers: list[Schema], root: Schema | None = None) -> Any:
        """`root` is the outermost schema of the same value, if `schema` is one of its branches."""
        if isinstance(schema, list):
            return [self.rewrite_schema(item, peers, root) for item in schema]
        if not isinstance(schema, dict):
            return schema
        self._count_visits(1 + len(peers))
        root = root or schema
        if "$ref" in schema and self._needs_inlining(schema, peers):
            return self._inline_ref(schema, peers, root)
        result = dict(schema)
        for keyword in schema.keys() & _DEFINITIONS:
            result[keyword] = {
                name: self.rewrite_schema(child, []) for name, child in schema[keyword].items()
            }
        for keyword in schema.keys() & _COMBINATORS:
            result[keyword] = self._rewrite_branches(schema, keyword, peers, root)
        if schema.keys() & _STRUCTURE_KEYWORDS:
            peers = peers + self._flatten_schemas([schema])[1:]
            result |= self._rewrite_children(schema, peers)
            if schema.get("properties") and "additionalProperties" not in schema:
                self._close_object(result, [schema, *peers], root)
        return result

    def _needs_inlining(self, schema: Schema, peers: list[Schema]) -> bool:
        """Definitions are rewritten in place, so a schema that extends one needs its own copy."""
        ref = schema["$ref"]
        if ref in self._inlined_refs:
            return False
        is_rewritten = not ref.startswith("#/") or ref.split("/")[1] in (*_DEFINITIONS, "properties")
        is_extended = any(member.keys() & _STRUCTURE_KEYWORDS for member in [schema, *peers])
        return not is_rewritten or is_extended or bool(schema.keys() & _COMBINATORS)

    def _inline_ref(self, schema: Schema, peers: list[Schema], root: Schema) -> Any:
        target = self._resolve_ref(schema["$ref"])
        if isinstance(target, dict):
            target = {key: value for key, value in target.items() if key not in (*_DEFINITIONS, "$id")}
        inlined = {"allOf" if key == "$ref" else key: value for key, value in schema.items()}
        inlined["allOf"] = [target, *schema.get("allOf", ())]
        self._inlined_refs.append(schema["$ref"])
        result = self.rewrite_schema(inlined, peers, root)
        self._inlined_refs.pop()
        return result

    def _rewrite_branches(self, schema: Schema, keyword: str, peers: list[Schema], root: Schema) -> list[Any]:
        branches = schema[keyword]
        peers = peers + self._flatten_schemas([schema | {keyword: []}])
        if keyword != "allOf":
            return self.rewrite_schema(branches, peers, root)
        return [
            self.rewrite_schema(branch, peers + self._flatten_schemas(branches[:i] + branches[i + 1 :]), root)
            for i, branch in enumerate(branches)
        ]

    def _rewrite_children(self, schema: Schema, peers: list[Schema]) -> Schema:
        def rewrite_child(child: Any, peer_children: Iterable[Any]) -> Any:
            self._count_visits(len(peers))
            return self.rewrite_schema(child, self._flatten_schemas(peer_children))

        children: Schema = {}
        values = _list_children(peers, _VALUE_KEYWORDS)
        for keyword in schema.keys() & _ITEM_KEYWORDS:
            children[keyword] = rewrite_child(schema[keyword], _list_children(peers, _ITEM_KEYWORDS))
        if "properties" in schema:
            children["properties"] = {
                name: rewrite_child(child, [*values, *(p.get("properties", {}).get(name) for p in peers)])
                for name, child in schema["properties"].items()
            }
        values = values + _list_children(peers, ["properties"])
        if "patternProperties" in schema:
            patterns = schema["patternProperties"].items()
            children["patternProperties"] = {name: rewrite_child(child, values) for name, child in patterns}
        if "additionalProperties" in schema:
            children["additionalProperties"] = rewrite_child(schema["additionalProperties"], values)
        return children

    def _close_object(self, result: Schema, group: list[Schema], root: Schema) -> None:
        if any(member.get(keyword, False) is not False for member in group for keyword in _OPEN_KEYWORDS):
            return
        names = [
            name for member in group for key in ("properties", "required") for name in member.get(key, ())
        ]
        patterns = [pattern for member in group for pattern in member.get("patternProperties", ())]
        self._count_visits(len(names) + len(patterns))
        if max(member.get("minProperties", 0) for member in group) > len(set(names)) and not patterns:
            return
        properties = dict.fromkeys(names, True) | result["properties"]
        if len(properties) > len(result["properties"]):
            # The model writes keys in this order, which must stay the document's.
            ordered = [name for name in self._list_property_names(root, set()) if name in properties]
            properties = dict.fromkeys(ordered) | properties
        result["properties"] = properties
        if patterns:
            result["patternProperties"] = dict.fromkeys(patterns, True) | result.get("patternProperties", {})
        result["additionalProperties"] = False

    def _list_property_names(self, schema: Any, visited_ids: set[int]) -> Iterator[str]:
        self._count_visits(1)
        if not isinstance(schema, dict) or id(schema) in visited_ids:
            return
        visited_ids.add(id(schema))
        for keyword, value in schema.items():
            if keyword == "properties":
                self._count_visits(len(value))
                yield from value
            elif keyword == "$ref" or keyword in _COMBINATORS:
                for branch in [self._resolve_ref(value)] if keyword == "$ref" else value:
                    yield from self._list_property_names(branch, visited_ids)

    def _flatten_schemas(self, schemas: Iterable[Any]) -> list[Schema]:
        """Return `schemas`, and all that they include through combinators and `$ref`."""
        found: dict[int, Schema] = {}
        pending = list(schemas)
        for schema in pending:
            self._count_visits(1)
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                pending += _list_children([schema], _COMBINATORS)
                if "$ref" in schema:
                    pending.append(self._resolve_ref(schema["$ref"]))
        return list(found.values())

    def _resolve_ref(self, ref: str) -> Any:
        origin, *path = unquote(ref).split("/")
        if origin != "#":
            raise LookupError(ref)
        target: Any = self._root
        for key in path:
            target = target[
                int(key) if isinstance(target, list) else key.replace("~1", "/").replace("~0", "~")
            ]
        return target

    def _count_visits(self, count: int) -> None:
        self._visit_count += count
        if self._visit_count > _MAX_VISITS:
            raise TooComplexError


def _list_children(schemas: list[Schema], keywords: Iterable[str]) -> list[Any]:
    children: list[Any] = []
    for schema in schemas:
        for keyword in filter(schema.__contains__, keywords):
            value = schema[keyword]
            if keyword in ("properties", "patternProperties"):
                children += value.values()
            else:
                children += value if isinstance(value, list) else [value]
    return children
