"""Proxies one request: waits for a backend, relays its response, and retries if the backend fails."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from enum import Enum, auto

import aiohttp
import msgspec
from aiohttp import web

from pagetide.config.router import RouterConfig
from pagetide.http.errors import ApiError, ClientDisconnectedError
from pagetide.http.requests import get_request_id
from pagetide.protocol import router as protocol
from pagetide.protocol.endpoints import JSON_MEDIA_TYPE, SSE_MEDIA_TYPE, get_error_encoder
from pagetide.router.backend import Backend
from pagetide.router.cancel_scopes import CancelScopes
from pagetide.router.pool import BackendPool
from pagetide.router.registry import PoolRegistry
from pagetide.router.request import ParsedRequest

logger = logging.getLogger(__name__)

# Returns the id of the KV producer that computed the prompt, or "" if none did.
type RemotePrefill = Callable[[web.Request, ParsedRequest], Awaitable[str]]

_REJECTION_STATUSES = {
    protocol.STATUS_NO_CAPACITY,
    protocol.STATUS_SHUTTING_DOWN,
    protocol.STATUS_UNSUPPORTED_VERSION,
}
_REJECTION_BACKOFF_SECONDS = 0.02  # for the load report that explains the rejection to arrive

_decode_usage = msgspec.msgpack.Decoder(protocol.Usage).decode


class RetryReason(Enum):
    REJECTED = auto()  # The backend did not start the request.
    BACKEND_SHUTDOWN = auto()
    BACKEND_FAILURE = auto()  # possibly caused by this request


_RETRY_REASONS_BY_FRAME_STATUS = {
    protocol.STATUS_SHUTTING_DOWN: RetryReason.BACKEND_SHUTDOWN,
    protocol.STATUS_ENGINE_FAILED: RetryReason.BACKEND_FAILURE,
}


@dataclass(slots=True)
class FinalResponse:
    """A non-streaming response, the last events of a stream, or an error."""

    status: int
    body: bytes
    usage: protocol.Usage | None = None  # None after an error, or from a backend with protocol version 1


class ProxiedRequest:
    def __init__(
        self,
        config: RouterConfig,
        registry: PoolRegistry,
        http_request: web.Request,
        request: ParsedRequest,
        *,
        prefill_only: bool = False,
    ) -> None:
        self._config = config
        self._registry = registry
        self._http_request = http_request
        self._request = request
        self._prefill_only = prefill_only
        self._request_id = get_request_id(http_request.headers)
        self._error_encoder = get_error_encoder(http_request.path)
        self._stream: web.StreamResponse | None = None  # set once the client has been sent anything
        self._resume_log = bytearray()
        self._kv_producer = ""
        self._num_backend_failures = 0
        self._read_deadline = 0.0

    @property
    def _pool(self) -> BackendPool:
        return self._registry.get_pool(self._request.pool_name)

    async def send_response(
        self, shutdown_scopes: CancelScopes, remote_prefill: RemotePrefill | None
    ) -> web.StreamResponse:
        try:
            async with shutdown_scopes.open_scope(self._is_blocked_on_client):
                if remote_prefill:
                    self._kv_producer = await remote_prefill(self._http_request, self._request)
                final = await self.run_with_retries()
        except TimeoutError:
            final = self._handle_error(ApiError(503, "The router shut down before this request finished."))
        except ApiError as error:
            final = self._handle_error(error)
        # This is outside the retry loop, so no backend failure can count or send anything twice.
        if final.usage:
            self._pool.metrics.record_usage(self._request.tenant, final.usage)
        if self._stream is None:
            headers = self._build_headers(JSON_MEDIA_TYPE)
            return web.Response(body=final.body, status=final.status, headers=headers)
        last_events = final.body if final.status == 200 else self._error_encoder.encode_stream_end(final.body)
        with suppress(ConnectionError):
            await self._stream.write_eof(last_events)
        return self._stream

    async def run_with_retries(self) -> FinalResponse:
        deadline, is_retry = time.monotonic() + self._config.queue_timeout, False
        while True:
            backend = await self._registry.acquire_backend(self._request, deadline, is_retry=is_retry)
            initial_log_size, is_retry = len(self._resume_log), True
            outcome = await self._run_attempt(backend)
            if isinstance(outcome, FinalResponse):
                return outcome
            if outcome is RetryReason.BACKEND_FAILURE:
                self._record_backend_failure(backend, made_progress=len(self._resume_log) > initial_log_size)
            if outcome is not RetryReason.REJECTED:
                deadline = time.monotonic() + self._config.queue_timeout
            elif time.monotonic() >= deadline:
                timeout = self._config.queue_timeout
                raise ApiError(503, f"No backend accepted the request in {timeout:g} s (--queue-timeout).")

    def _handle_error(self, error: ApiError) -> FinalResponse:
        """Raise `error`, unless the stream's headers have been sent."""
        if self._stream is None:
            raise error
        return FinalResponse(error.status, error.encode_body(self._error_encoder))

    def _record_backend_failure(self, backend: Backend, *, made_progress: bool) -> None:
        logger.warning("Backend %s failed during request %r.", backend.url, self._request_id)
        backend.load = None  # until its next report
        self._num_backend_failures += 1
        self._pool.metrics.num_backend_failures += 1
        num_failures, max_retries = self._num_backend_failures, self._config.max_retries
        if num_failures > max_retries:
            reason = f"--max-retries={max_retries}"
        elif num_failures > 1 and not made_progress and len(self._pool.serving_backends) < 2:
            reason = "it may be their cause, and fewer than 2 backends remain"
        else:
            return
        raise ApiError(502, f"Request failed after {num_failures} backend failures ({reason}).")

    async def _run_attempt(self, backend: Backend) -> FinalResponse | RetryReason:
        metrics = self._pool.metrics
        metrics.num_in_flight += 1
        try:
            if (load := backend.load) is None:
                return RetryReason.REJECTED
            async with (
                backend.open_requests.open_scope(self._may_have_unread_frames),
                self._post_request(backend) as response,
            ):
                if response.status in _REJECTION_STATUSES:
                    await response.read()
                    await asyncio.sleep(_REJECTION_BACKOFF_SECONDS)
                    return RetryReason.REJECTED
                self._registry.release_reservation(self._request, backend)
                if response.status != 200 or not self._request.num_sequences:
                    return FinalResponse(response.status, await response.read())
                return await self._relay_frames(response, load.fingerprint)
        except aiohttp.ClientConnectorError:
            backend.load = None
            return RetryReason.REJECTED
        except aiohttp.ClientError, ConnectionError, TimeoutError:
            if (transport := self._http_request.transport) is None or transport.is_closing():
                raise ClientDisconnectedError from None
            return RetryReason.BACKEND_FAILURE
        finally:
            metrics.num_in_flight -= 1
            self._registry.release_reservation(self._request, backend)

    def _is_blocked_on_client(self) -> bool:
        """A write to the client must not be canceled, since aiohttp then fails the next one too."""
        transport = self._http_request.transport
        return transport is not None and transport.get_write_buffer_size() > 0

    def _may_have_unread_frames(self) -> bool:
        """With a slow client, the rest of a stream can be in socket buffers after its server has exited."""
        now = time.monotonic()
        if self._is_blocked_on_client():
            self._read_deadline = now + self._config.backend_timeout
        return now < self._read_deadline

    def _post_request(self, backend: Backend) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        request = self._request
        path, data, media_type = self._http_request.path, request.body, JSON_MEDIA_TYPE
        if request.num_sequences:
            routed_request = protocol.RoutedRequest(
                body=request.body,
                priority=request.priority,
                prefix_hashes=list(request.prefix_hashes),
                resume_log=bytes(self._resume_log),
                prefill_only=self._prefill_only,
                kv_producer=self._kv_producer,
            )
            path, media_type = protocol.PATH_PREFIX + path, protocol.MEDIA_TYPE
            data = msgspec.msgpack.encode(routed_request)
        headers = {"Content-Type": media_type, "X-Request-Id": self._request_id}
        return self._registry.session.post(backend.url + path, data=data, headers=headers)

    async def _relay_frames(
        self, response: aiohttp.ClientResponse, fingerprint: str
    ) -> FinalResponse | RetryReason:
        decoder, read_data = protocol.FrameDecoder(), response.content.readany
        while data := await read_data():
            for frame in decoder.feed(data):
                if frame.status in _RETRY_REASONS_BY_FRAME_STATUS:
                    return _RETRY_REASONS_BY_FRAME_STATUS[frame.status]
                if self._stream is None and response.content_type == SSE_MEDIA_TYPE:
                    self._request.fingerprint = fingerprint
                    headers = self._build_headers(f"{SSE_MEDIA_TYPE}; charset=utf-8")
                    self._stream = web.StreamResponse(headers=headers)
                    await self._stream.prepare(self._http_request)
                if frame.status != protocol.STATUS_PARTIAL or self._stream is None:
                    usage = _decode_usage(frame.metadata) if frame.metadata else None
                    return FinalResponse(frame.status, bytes(frame.payload), usage)
                self._resume_log += frame.metadata
                await self._stream.write(frame.payload)
        return RetryReason.BACKEND_FAILURE

    def _build_headers(self, media_type: str) -> dict[str, str]:
        return {"Content-Type": media_type, "X-Request-Id": self._request_id, "Cache-Control": "no-cache"}
