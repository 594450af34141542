"""The endpoint table: the one declaration of each POST endpoint of the public API.

The server's direct and routed routes, the OpenAPI document and the router's routes are built from it.
The router imports this module, so the classes that need pydantic or a tokenizer are named by import path.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

JSON_MEDIA_TYPE = "application/json"
SSE_MEDIA_TYPE = "text/event-stream"
SSE_DONE = b"data: [DONE]\n\n"


def encode_sse_event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


@dataclass(frozen=True, kw_only=True)
class ErrorEncoder:
    """The error format of an API dialect."""

    body_type: type[Struct]  # The schema in the OpenAPI document.
    encode_body: Callable[[int, str, str | None], bytes]  # (status, message, param) -> JSON
    encode_stream_end: Callable[[bytes], bytes]  # That JSON -> the last events of a failed stream


@dataclass(frozen=True, kw_only=True)
class CostFields:
    """The body fields from which the router estimates a request's cost, without a tokenizer."""

    prompt: str  # Counted as prompt tokens, and hashed incrementally for prefix affinity.
    context: tuple[str, ...] = ()  # Also counted. Requests share a prefix only if these are equal.
    num_sequences: str | None = None  # None if a request always has one sequence.


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """`body_type` and `response_encoder` are `module:name` paths to subclasses from `api.dialect`."""

    path: str
    summary: str
    body_type: str
    response_encoder: str
    error_encoder: ErrorEncoder
    cost_fields: CostFields | None = None  # None if the endpoint does not use the engine.

    @property
    def generates(self) -> bool:
        return self.cost_fields is not None


class Error(Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(Struct):
    error: Error


_OPENAI_ERROR_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    500: "InternalServerError",
    502: "BadGatewayError",
    503: "ServiceUnavailableError",
}


def _encode_openai_error(status: int, message: str, param: str | None) -> bytes:
    error_type = _OPENAI_ERROR_TYPES.get(status, "BadRequestError")
    error = {"message": message, "type": error_type, "param": param, "code": status}
    # `message` can quote lone surrogates from the request. `json` escapes them, but msgspec raises.
    return json.dumps({"error": error}).encode()


OPENAI_ERROR_ENCODER = ErrorEncoder(
    body_type=ErrorBody,
    encode_body=_encode_openai_error,
    encode_stream_end=lambda body: encode_sse_event(body) + SSE_DONE,
)

ENDPOINTS = {
    endpoint.path: endpoint
    for endpoint in (
        Endpoint(
            path="/v1/completions",
            summary="Create a completion",
            body_type="pagetide.api.openai.requests:CompletionRequest",
            response_encoder="pagetide.api.openai.responses:CompletionEncoder",
            error_encoder=OPENAI_ERROR_ENCODER,
            cost_fields=CostFields(prompt="prompt", num_sequences="n"),
        ),
        Endpoint(
            path="/v1/chat/completions",
            summary="Create a chat completion",
            body_type="pagetide.api.openai.requests:ChatRequest",
            response_encoder="pagetide.api.openai.responses:ChatEncoder",
            error_encoder=OPENAI_ERROR_ENCODER,
            cost_fields=CostFields(prompt="messages", context=("tools",), num_sequences="n"),
        ),
        Endpoint(
            path="/tokenize",
            summary="Encode a prompt or messages as token ids",
            body_type="pagetide.api.openai.tokenize:TokenizeRequest",
            response_encoder="pagetide.api.openai.tokenize:TokenizeResponse",
            error_encoder=OPENAI_ERROR_ENCODER,
        ),
        Endpoint(
            path="/detokenize",
            summary="Decode token ids to text",
            body_type="pagetide.api.openai.tokenize:DetokenizeRequest",
            response_encoder="pagetide.api.openai.tokenize:DetokenizeResponse",
            error_encoder=OPENAI_ERROR_ENCODER,
        ),
    )
}


def get_error_encoder(path: str) -> ErrorEncoder:
    """Paths outside the table, such as probes and unknown paths, use OpenAI's format."""
    endpoint = ENDPOINTS.get(path)
    return endpoint.error_encoder if endpoint else OPENAI_ERROR_ENCODER
