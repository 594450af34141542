"""How a request arrives and its response leaves: as plain HTTP, or in `pagetide.protocol.router`."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Iterable
from dataclasses import replace

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from pagetide.api.admission import AdmissionController
from pagetide.api.dialect import ChoiceDelta, ResponseEncoder, count_usage
from pagetide.api.engine_client import Generation
from pagetide.api.resumption import ResumeLog
from pagetide.http.auth import ANONYMOUS, Tenant
from pagetide.http.errors import ApiError, ClientDisconnectedError
from pagetide.http.requests import check_body_size, read_body
from pagetide.inputs.processor import InputProcessor
from pagetide.outputs.processor import Choice
from pagetide.protocol import router as router_protocol
from pagetide.protocol.endpoints import JSON_MEDIA_TYPE, ErrorEncoder
from pagetide.protocol.engine import TokenParams
from pagetide.protocol.router import ResumeLogHeader, RoutedRequest, encode_final_frame, encode_frame
from pagetide.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_RETRYABLE_STATUSES = (router_protocol.STATUS_ENGINE_FAILED, router_protocol.STATUS_SHUTTING_DOWN)

_decode_routed_request = msgspec.msgpack.Decoder(RoutedRequest).decode


class Transport:
    """One request from a client that is connected directly."""

    is_resumed = False

    def __init__(self, send: Send, body: bytes, tenant: Tenant, created: int) -> None:
        self.tenant = tenant
        self.created = created  # The response's Unix timestamp.
        self._send = send
        self._body = body

    def take_body(self) -> bytes:
        """Return the client's JSON, and drop the reference so that a long generation does not retain it."""
        body, self._body = self._body, b""
        return body

    def check_capacity(self) -> None:
        """Enforce any limit other than that of the engine's queue."""

    async def create_generation(self, encoder: ResponseEncoder, arrival_time: float) -> Generation:
        return Generation(encoder.choices, arrival_time, is_streaming=encoder.body.stream)

    def admit(self) -> None:
        """Called just before the engine gets the request."""

    async def acknowledge_admission(self, request_id: str) -> None:
        """A client gets no headers before a non-streaming result, which decides their status."""

    async def send_response(self, encoder: ResponseEncoder) -> None:
        payload = await _encode_response(encoder)
        await self.send_headers(encoder.request_id, JSON_MEDIA_TYPE, len(payload))
        await self._send_last_bytes(payload)

    async def send_error(self, error: ApiError, error_encoder: ErrorEncoder) -> None:
        raise error  # No headers were sent, so the application's exception handler can respond.

    async def send_headers(
        self, request_id: str, content_type: str, content_length: int | None = None
    ) -> None:
        headers = {"x-request-id": request_id, "cache-control": "no-cache", "content-type": content_type}
        if content_length is not None:
            headers["content-length"] = str(content_length)
        raw_headers = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw_headers})

    def send_events(self, events: bytes, deltas: Iterable[ChoiceDelta]) -> Awaitable[None]:
        """It runs for each token, so it returns the ASGI server's awaitable and adds no coroutine."""
        return self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def send_last_events(self, events: bytes, encoder: ResponseEncoder, error: ApiError | None) -> None:
        await self._send_last_bytes(events)

    async def _send_last_bytes(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data})


async def create_direct_transport(max_body_bytes: int, request: Request, send: Send) -> Transport:
    body = await _read_request_body(request, max_body_bytes, JSON_MEDIA_TYPE)
    return Transport(send, body, request.scope.get("tenant", ANONYMOUS), int(time.time()))


class RoutedTransport(Transport):
    """One request from a router. The response is framed, and a stream's frames extend its resume log."""

    def __init__(
        self, send: Send, request: RoutedRequest, resume_log: ResumeLog, admission: AdmissionController
    ) -> None:
        # The router has already scoped `cache_salt` to the client's tenant.
        super().__init__(send, request.body, ANONYMOUS, resume_log.header.created)
        self.is_resumed = resume_log.is_resumed
        self._request = request
        self._resume_log = resume_log
        self._admission = admission

    def check_capacity(self) -> None:
        self._admission.check_capacity(self._request)

    async def create_generation(self, encoder: ResponseEncoder, arrival_time: float) -> Generation:
        if self.is_resumed or len(encoder.choices) > 1:
            choices = await asyncio.to_thread(self._resume_log.replay, encoder)
        else:
            choices = self._resume_log.replay(encoder)
        if self._request.kv_producer and choices[0].sequence.params.prompt_logprobs is None:
            for choice in choices:
                choice.sequence = replace(choice.sequence, kv_transfer_params=self._request.kv_producer)
        return Generation(choices, arrival_time, is_streaming=encoder.body.stream)

    def admit(self) -> None:
        self._admission.admit_request(self._request)

    async def acknowledge_admission(self, request_id: str) -> None:
        await self.send_headers(request_id, JSON_MEDIA_TYPE)

    async def send_response(self, encoder: ResponseEncoder) -> None:
        """It needs no resume log: the client has received nothing, so another server can start again."""
        payload = await _encode_response(encoder)
        await self._send_last_bytes(encode_final_frame(payload, count_usage(encoder.choices)))

    async def send_error(self, error: ApiError, error_encoder: ErrorEncoder) -> None:
        await self._send_last_bytes(encode_frame(error.encode_body(error_encoder), status=error.status))

    def send_events(self, events: bytes, deltas: Iterable[ChoiceDelta]) -> Awaitable[None]:
        return super().send_events(encode_frame(events, self._resume_log.encode_entries(deltas)), deltas)

    async def send_last_events(self, events: bytes, encoder: ResponseEncoder, error: ApiError | None) -> None:
        if error is None:
            frame = encode_final_frame(events, count_usage(encoder.choices))
        elif error.status in _RETRYABLE_STATUSES:
            frame = encode_frame(b"", status=error.status)  # The router resumes the stream on another server.
        else:
            frame = encode_frame(events, status=200)
        await self._send_last_bytes(frame)


class PrefillOnlyTransport(RoutedTransport):
    """Computes a request's prompts into the prefix cache, and responds with where their blocks are."""

    def __init__(
        self,
        send: Send,
        request: RoutedRequest,
        resume_log: ResumeLog,
        admission: AdmissionController,
        kv_transfer_params: str,
    ) -> None:
        super().__init__(send, request, resume_log, admission)
        self._kv_transfer_params = kv_transfer_params

    async def create_generation(self, encoder: ResponseEncoder, arrival_time: float) -> Generation:
        choices = encoder.choices
        if choices[0].sequence.params.prompt_logprobs is not None:
            raise ApiError(400, "prefill_only cannot be used with prompt_logprobs, which bypasses the cache.")
        # One sequence for each prompt. The token that it samples is discarded.
        params = TokenParams(max_tokens=1, temperature=0)
        prompts = [
            replace(choice.sequence, params=params) for choice in choices if choice.sequence.choice == 0
        ]
        tokenizer = choices[0].tokenizer
        choices = [Choice(index, prompt, SamplingParams(), tokenizer) for index, prompt in enumerate(prompts)]
        return Generation(choices, arrival_time, is_streaming=False)

    async def send_response(self, encoder: ResponseEncoder) -> None:
        await self._send_last_bytes(encode_frame(self._kv_transfer_params.encode(), status=200))


class RoutedTransportFactory:
    def __init__(
        self,
        max_body_bytes: int,
        admission: AdmissionController,
        input_processor: InputProcessor,
        kv_transfer_params: str,
    ) -> None:
        self._max_body_bytes = max_body_bytes
        self._admission = admission
        self._input_processor = input_processor
        self._kv_transfer_params = kv_transfer_params
        self._seed_generator = random.Random(input_processor.config.seed)

    async def create_transport(self, request: Request, send: Send) -> Transport:
        routed_request = await self._read_routed_request(request)
        fingerprint = self._admission.fingerprint
        new_header = ResumeLogHeader(fingerprint, int(time.time()), self._seed_generator.getrandbits(64))
        resume_log = ResumeLog(routed_request.resume_log, new_header, self._input_processor)
        if resume_log.header.fingerprint != fingerprint:
            raise ApiError(
                router_protocol.STATUS_WRONG_SERVER,
                "The stream began on different weights: the resume log's fingerprint is not this server's.",
            )
        if not routed_request.prefill_only:
            return RoutedTransport(send, routed_request, resume_log, self._admission)
        if not self._kv_transfer_params:
            raise ApiError(router_protocol.STATUS_WRONG_SERVER, "prefill_only needs --kv-role prefill.")
        return PrefillOnlyTransport(
            send, routed_request, resume_log, self._admission, self._kv_transfer_params
        )

    async def _read_routed_request(self, request: Request) -> RoutedRequest:
        try:
            router_protocol.check_peer_version(request.headers)
        except router_protocol.UnsupportedVersionError as error:
            logger.error("Rejected a router's request: %s.", error)
            raise ApiError(
                router_protocol.STATUS_UNSUPPORTED_VERSION, f"Request rejected: {error}."
            ) from None
        max_bytes = self._max_body_bytes + router_protocol.MAX_RESUME_LOG_BYTES
        routed_request = _decode_routed_request(
            await _read_request_body(request, max_bytes, router_protocol.MEDIA_TYPE)
        )
        check_body_size(len(routed_request.body) - router_protocol.MAX_ADDED_BODY_BYTES, self._max_body_bytes)
        return routed_request


async def _read_request_body(request: Request, max_bytes: int, media_type: str) -> bytes:
    try:
        return await read_body(request.headers, request.stream(), max_bytes, media_type=media_type)
    except ClientDisconnect:
        raise ClientDisconnectedError from None


async def _encode_response(encoder: ResponseEncoder) -> bytes:
    if encoder.is_expensive:
        return await asyncio.to_thread(encoder.encode_response)
    return encoder.encode_response()
