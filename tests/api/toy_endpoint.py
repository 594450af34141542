"""Runs `pagetide` with one more entry in the endpoint table. Its dialect is in `toy_dialect`."""

import msgspec

from pagetide import cli
from pagetide.protocol.endpoints import ENDPOINTS, CostFields, Endpoint, ErrorEncoder


class ToyError(msgspec.Struct):
    status: int
    detail: str


TOY_ENDPOINT = Endpoint(
    path="/toy/generate",
    summary="Generate token ids",
    body_type="tests.api.toy_dialect:ToyRequest",
    response_encoder="tests.api.toy_dialect:ToyEncoder",
    error_encoder=ErrorEncoder(
        body_type=ToyError,
        encode_body=lambda status, message, param: msgspec.json.encode(ToyError(status, message)),
        encode_stream_end=lambda body: b"event: failure\ndata: %b\n\n" % body,
    ),
    cost_fields=CostFields(prompt="input"),
)

if __name__ == "__main__":
    ENDPOINTS[TOY_ENDPOINT.path] = TOY_ENDPOINT
    cli.main()
