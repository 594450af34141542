"""Parses the few fields of a request body that routing needs. The server validates the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import Raw

from pagetide.http.auth import MAX_CACHE_SALT_LENGTH, Tenant
from pagetide.http.errors import ApiError
from pagetide.protocol.endpoints import CostFields, Endpoint
from pagetide.protocol.prefix_index import BYTES_PER_TOKEN, hash_prompt
from pagetide.router.dispatcher import QueuedRequest

_HIGHEST_PRIORITY, _LOWEST_PRIORITY = -(2**63), 2**63 - 1  # MessagePack's range for signed integers
_decode_cache_salt = msgspec.json.Decoder(
    Annotated[str, msgspec.Meta(max_length=MAX_CACHE_SALT_LENGTH)] | None
).decode


@dataclass(eq=False, slots=True, kw_only=True)
class ParsedRequest(QueuedRequest):
    """A client's request, as the queue and the proxy carry it."""

    tenant: Tenant
    body: bytes  # to forward, with `cache_salt` scoped to the tenant
    model_name: str  # empty if the body names no model
    pool_name: str = ""  # of the pool that it was last assigned to


def parse_request(body: bytes, tenant: Tenant, endpoint: Endpoint) -> ParsedRequest:
    try:
        fields = _create_decoder(endpoint.cost_fields)(body)
    except msgspec.ValidationError:
        raise ApiError(400, "The body must be a JSON object.") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from None
    model_name = _decode_field(fields.model, "")
    if (cost_fields := endpoint.cost_fields) is None:
        return ParsedRequest(
            priority=_HIGHEST_PRIORITY, num_sequences=0, tenant=tenant, body=body, model_name=model_name
        )
    cache_salt = bytes(fields.cache_salt)
    if tenant.cache_secret:
        cache_salt = _scope_cache_salt(cache_salt, tenant)
        body = _append_cache_salt(body, cache_salt)
    prompt = memoryview(getattr(fields, cost_fields.prompt))
    context = b"".join(getattr(fields, name) for name in cost_fields.context)
    num_sequences_field = getattr(fields, cost_fields.num_sequences) if cost_fields.num_sequences else Raw()
    return ParsedRequest(
        priority=max(_HIGHEST_PRIORITY, min(_decode_field(fields.priority, 0), _LOWEST_PRIORITY)),
        num_sequences=max(1, _decode_field(num_sequences_field, 1)),
        num_prompt_tokens=(len(prompt) + len(context)) // BYTES_PER_TOKEN,
        prefix_hashes=hash_prompt(prompt, cache_salt + context),
        tenant=tenant,
        body=body,
        model_name=model_name,
    )


@cache
def _create_decoder(cost_fields: CostFields | None) -> Callable[[bytes], Any]:
    """Each field stays raw JSON, so a huge or invalid value costs nothing to decode."""
    names = ["model", "cache_salt", "priority"]
    if cost_fields:
        names += filter(None, [cost_fields.prompt, *cost_fields.context, cost_fields.num_sequences])
    return msgspec.json.Decoder(
        msgspec.defstruct("RoutingFields", [(name, Raw, Raw()) for name in names])
    ).decode


def _decode_field[Value](field: Raw, default: Value) -> Value:
    """Return `default` if `field` is absent or has another type."""
    try:
        return msgspec.json.decode(field, type=type(default), strict=False) if field else default
    except ValueError:
        return default


def _scope_cache_salt(field: bytes, tenant: Tenant) -> bytes:
    """Both `field` and the result are JSON."""
    try:
        cache_salt = _decode_cache_salt(field or b"null")
    except ValueError as error:
        raise ApiError(400, f"cache_salt: {error}.", "cache_salt") from None
    return msgspec.json.encode(tenant.scope_cache_salt(cache_salt or ""))


def _append_cache_salt(body: bytes, cache_salt: bytes) -> bytes:
    """The last of duplicate keys wins, so this overrides the client's field without re-encoding the body."""
    end = body.rindex(b"}")
    separator = b"," if b'"' in body else b""
    return b"".join([memoryview(body)[:end], separator, b'"cache_salt":', cache_salt, b"}"])
