"""Builds the OpenAPI document from the endpoint table and the types that it names."""

from pkgutil import resolve_name
from typing import Any

import msgspec
from pydantic.json_schema import models_json_schema

from pagetide.api.openai.schemas import ModelList, Version
from pagetide.http.auth import OPEN_PATHS
from pagetide.protocol.endpoints import (
    ENDPOINTS,
    JSON_MEDIA_TYPE,
    SSE_MEDIA_TYPE,
    Endpoint,
    get_error_encoder,
)

type _JsonObject = dict[str, Any]

_ERROR_DESCRIPTIONS = {
    400: "Invalid request body",
    401: "Missing or invalid API key",
    404: "Unknown model",
    413: "Request body too large",
    500: "The engine died or hung",
    503: "The queue is full, or the server is shutting down",
}
_REF_PREFIX = "#/components/schemas/"


def build_openapi_document(version: str, *, has_api_key: bool) -> _JsonObject:
    body_types = {path: resolve_name(endpoint.body_type) for path, endpoint in ENDPOINTS.items()}
    body_refs, body_schemas = models_json_schema(
        [(body_type, "validation") for body_type in body_types.values()], ref_template=_REF_PREFIX + "{model}"
    )
    struct_types = [ModelList, Version]
    for endpoint in ENDPOINTS.values():
        struct_types += _get_response_type(endpoint), endpoint.error_encoder.body_type
    refs, struct_schemas = msgspec.json.schema_components(struct_types, ref_template=_REF_PREFIX + "{name}")
    struct_refs: dict[type, _JsonObject] = dict(zip(struct_types, refs, strict=True))

    def describe_operation(path: str, summary: str, content: _JsonObject, *statuses: int) -> _JsonObject:
        responses = {"200": {"description": "Success"} | ({"content": content} if content else {})}
        operation: _JsonObject = {"summary": summary, "responses": responses}
        if has_api_key and path not in OPEN_PATHS:
            operation["security"] = [{"key": []}]
            statuses += (401,)
        error_content = _describe_json(struct_refs[get_error_encoder(path).body_type])
        for status in statuses:
            responses[str(status)] = {"description": _ERROR_DESCRIPTIONS[status], "content": error_content}
        return operation

    get_routes: list[tuple[str, str, _JsonObject, list[int]]] = [
        ("/v1/models", "List the served model names", _describe_json(struct_refs[ModelList]), []),
        ("/version", "Get the server's version", _describe_json(struct_refs[Version]), []),
        ("/health", "Liveness probe", {}, [503]),
        ("/ready", "Readiness probe", {}, [503]),
        ("/metrics", "Prometheus metrics", {"text/plain": {"schema": {"type": "string"}}}, []),
    ]
    paths = {
        path: {"get": describe_operation(path, summary, content, *statuses)}
        for path, summary, content, statuses in get_routes
    }
    for path, endpoint in ENDPOINTS.items():
        content = _describe_json(struct_refs[_get_response_type(endpoint)])
        if endpoint.generates:
            content[SSE_MEDIA_TYPE] = {}
        operation = describe_operation(path, endpoint.summary, content, 400, 404, 413, 500, 503)
        body_content = _describe_json(body_refs[body_types[path], "validation"])
        paths[path] = {"post": operation | {"requestBody": {"required": True, "content": body_content}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Pagetide", "version": version},
        "paths": paths,
        "components": {
            "schemas": body_schemas["$defs"] | struct_schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _get_response_type(endpoint: Endpoint) -> Any:
    encoder_type = resolve_name(endpoint.response_encoder)
    return encoder_type.response_type if endpoint.generates else encoder_type


def _describe_json(schema: _JsonObject) -> _JsonObject:
    return {JSON_MEDIA_TYPE: {"schema": schema}}
