"""The path of every request to an endpoint, direct or routed: read, admit, parse, run and encode."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pkgutil import resolve_name

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pagetide.api.dialect import GenerationBody, ResponseEncoder, encode_json, take_deltas
from pagetide.api.engine_client import EngineClient, Generation
from pagetide.api.request_parser import RequestParser
from pagetide.api.transports import Transport
from pagetide.http.auth import Tenant
from pagetide.http.errors import ClientDisconnectedError
from pagetide.http.requests import get_request_id
from pagetide.inputs.processor import InputProcessor
from pagetide.outputs.processor import Choice
from pagetide.protocol.endpoints import JSON_MEDIA_TYPE, SSE_MEDIA_TYPE, Endpoint


class RequestHandler:
    """The ASGI application of one route. `create_transport` decides whether it is direct or routed."""

    def __init__(
        self,
        endpoint: Endpoint,
        create_transport: Callable[[Request, Send], Awaitable[Transport]],
        *,
        engine: EngineClient,
        parser: RequestParser,
        input_processor: InputProcessor,
        model_name: str,
    ) -> None:
        self._endpoint = endpoint
        self._body_type = resolve_name(endpoint.body_type)
        self._encoder_type = resolve_name(endpoint.response_encoder)
        self._create_transport = create_transport
        self._engine = engine
        self._parser = parser
        self._input_processor = input_processor
        self._model_name = model_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival_time = time.monotonic()
        request = Request(scope, receive)
        transport = await self._create_transport(request, send)  # This reads the body.

        # Reject before the cost of tokenizing. Both checks are repeated on admission.
        transport.check_capacity()
        self._engine.check_capacity(self._parser.num_pending)

        if not self._endpoint.generates:
            create_response = partial(self._encoder_type.from_request, input_processor=self._input_processor)
            _, response = await self._parser.parse(transport.take_body(), self._body_type, create_response)
            await Response(encode_json(response), media_type=JSON_MEDIA_TYPE)(scope, receive, send)
            return

        request_id = get_request_id(request.headers)
        create_choices = partial(self._create_choices, transport.tenant)
        body, choices = await self._parser.parse(transport.take_body(), self._body_type, create_choices)
        encoder = self._encoder_type(request_id, self._model_name, body, choices, transport.created)
        generation = await transport.create_generation(encoder, arrival_time)

        transport.admit()  # No await until the engine has the request, so two cannot take the same capacity.
        with self._engine.run_generation(generation):
            watcher = asyncio.create_task(_fail_on_disconnect(receive, generation))
            send_output = self._send_stream if generation.is_streaming else self._send_response
            try:
                # In a separate task, each token does not resume the stack of middleware above this frame.
                await asyncio.create_task(send_output(transport, generation, encoder))
            finally:
                watcher.cancel()

    def _create_choices(self, tenant: Tenant, body: GenerationBody) -> list[Choice]:
        body.cache_salt = tenant.scope_cache_salt(body.cache_salt)
        choices = body.create_choices(self._input_processor)
        if any(choice.sequence.cache_salt != body.cache_salt for choice in choices):
            raise TypeError(f"{type(body).__name__} dropped cache_salt, so tenants would share a cache.")
        return choices

    async def _send_response(
        self, transport: Transport, generation: Generation, encoder: ResponseEncoder
    ) -> None:
        await transport.acknowledge_admission(encoder.request_id)
        await generation.updated
        if generation.error:
            await transport.send_error(generation.error, self._endpoint.error_encoder)
        else:
            await transport.send_response(encoder)

    async def _send_stream(
        self, transport: Transport, generation: Generation, encoder: ResponseEncoder
    ) -> None:
        await transport.send_headers(encoder.request_id, f"{SSE_MEDIA_TYPE}; charset=utf-8")
        # These events are sent with the first token, so that the first chunk's latency is the TTFT.
        events = b"" if transport.is_resumed else encoder.encode_stream_start()
        while True:
            await generation.updated
            deltas, is_finished = take_deltas(generation.take_updated_choices()), generation.is_finished
            if encoder.is_expensive:
                events += await asyncio.to_thread(encoder.encode_deltas, deltas)
            else:
                events += encoder.encode_deltas(deltas)
            if is_finished:
                break
            await transport.send_events(events, deltas)
            events = b""
        if error := generation.error:
            error_encoder = self._endpoint.error_encoder
            events += error_encoder.encode_stream_end(error.encode_body(error_encoder))
        else:
            events += encoder.encode_stream_end()
        await transport.send_last_events(events, encoder, error)


async def _fail_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.fail(ClientDisconnectedError())
