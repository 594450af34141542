"""The router's routes. Only a request that needs a backend is queued, and so scales a service from zero."""

import asyncio
import os
import time
from collections.abc import Iterable
from importlib.metadata import version

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from pagetide.config.router import RouterConfig
from pagetide.http.auth import Authenticator, Tenant
from pagetide.http.errors import ApiError
from pagetide.http.requests import read_body
from pagetide.protocol.endpoints import ENDPOINTS, JSON_MEDIA_TYPE, get_error_encoder
from pagetide.router.backend import Backend
from pagetide.router.cancel_scopes import CancelScopes
from pagetide.router.metrics import RouterCollector
from pagetide.router.prefill import PrefillRouter
from pagetide.router.proxy import ProxiedRequest
from pagetide.router.registry import PoolRegistry
from pagetide.router.request import parse_request

_TENANT = web.RequestKey("tenant", Tenant)


class Router:
    def __init__(self, config: RouterConfig, registry: PoolRegistry, prefill: PrefillRouter | None) -> None:
        self.is_draining = False
        self.shutdown_scopes = CancelScopes()
        self.num_open_requests = 0  # counted from the first byte of their bodies
        self.last_active_time = 0.0
        self._config = config
        self._registry = registry
        self._remote_prefill = prefill.prefill_prompt if prefill else None
        self._authenticator = Authenticator(config.api_key)
        self._collector = RouterCollector(registry, prefill.registry if prefill else None)
        self._version = version("pagetide")
        self._start_time = int(time.time())

    def create_app(self) -> web.Application:
        app = web.Application(middlewares=[self._authenticate_and_map_errors])
        app.on_response_prepare.append(self._close_if_draining)
        app.add_routes(
            [
                *(web.post(path, self._proxy_request) for path in ENDPOINTS),
                web.get("/v1/models", self._list_models),
                web.get("/openapi.json", self._get_openapi),
                web.get("/version", self._get_version),
                web.get("/health", self._check_health),
                web.get("/ready", self._check_ready),
                web.get("/metrics", self._get_metrics),
            ]
        )
        return app

    @web.middleware
    async def _authenticate_and_map_errors(
        self, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        try:
            authorization = os.fsencode(request.headers.get("Authorization", ""))
            request[_TENANT] = self._authenticator.authenticate(request.path, authorization)
            return await handler(request)
        except web.HTTPException as error:
            return _create_error_response(request, ApiError(error.status, error.reason))
        except ApiError as error:
            return _create_error_response(request, error)

    async def _close_if_draining(self, http_request: web.Request, response: web.StreamResponse) -> None:
        """Closing makes the client's next request reach another router."""
        if self.is_draining:
            response.headers["Connection"] = "close"
        if response.headers.get("Connection") == "close":
            response.force_close()

    async def _proxy_request(self, http_request: web.Request) -> web.StreamResponse:
        self.num_open_requests += 1
        try:
            request = parse_request(
                await self._read_body(http_request), http_request[_TENANT], ENDPOINTS[http_request.path]
            )
            proxied = ProxiedRequest(self._config, self._registry, http_request, request)
            self._registry.assign_pool(request)
            return await proxied.send_response(self.shutdown_scopes, self._remote_prefill)
        finally:
            self.num_open_requests -= 1
            self.last_active_time = time.monotonic()

    async def _read_body(self, http_request: web.Request) -> bytes:
        budget, num_reserved_bytes = self._registry.budget, 0

        def reserve_bytes(num_bytes: int) -> None:
            nonlocal num_reserved_bytes
            num_reserved_bytes += num_bytes
            budget.used += num_bytes
            self._registry.check_budget()

        try:
            return await read_body(
                http_request.headers,
                http_request.content.iter_any(),
                self._config.max_body_bytes,
                timeout=self._config.send_timeout,
                on_chunk=reserve_bytes,
            )
        finally:
            budget.used -= num_reserved_bytes

    async def _list_models(self, http_request: web.Request) -> web.Response:
        """A model that no backend is serving is listed without `max_model_len`."""
        cards = {
            name: {"id": name, "object": "model", "created": self._start_time, "owned_by": "pagetide"}
            for name in self._registry.model_names
        }
        pools = self._registry.active_pools
        bodies = await asyncio.gather(
            *(self._fetch_from_any(pool.serving_backends, http_request.path) for pool in pools)
        )
        for body in filter(None, bodies):
            cards |= {card["id"]: card for card in msgspec.json.decode(body)["data"]}
        return _create_json_response({"object": "list", "data": list(cards.values())})

    async def _get_openapi(self, http_request: web.Request) -> web.Response:
        backends = [backend for pool in self._registry.active_pools for backend in pool.serving_backends]
        if (body := await self._fetch_from_any(backends, http_request.path)) is None:
            raise ApiError(503, "No backend is available.")
        return web.Response(body=body, content_type=JSON_MEDIA_TYPE)

    async def _fetch_from_any(self, backends: Iterable[Backend], path: str) -> bytes | None:
        """Return the body of the first successful GET of `path`."""
        session, timeout = self._registry.session, aiohttp.ClientTimeout(self._config.backend_timeout)
        for backend in backends:
            try:
                async with session.get(
                    backend.url + path, timeout=timeout, raise_for_status=True
                ) as response:
                    return await response.read()
            except aiohttp.ClientError, TimeoutError:
                continue
        return None

    async def _get_version(self, http_request: web.Request) -> web.Response:
        return _create_json_response({"version": self._version})

    async def _check_health(self, http_request: web.Request) -> web.Response:
        return web.Response()

    async def _check_ready(self, http_request: web.Request) -> web.Response:
        """The router is ready without backends too, or no request could trigger a scale-up from zero."""
        if self.is_draining:
            raise ApiError(503, "The router is shutting down.")
        if not self._registry.is_synced:
            raise ApiError(503, "The router has not listed its Service's EndpointSlices yet. See its log.")
        return web.Response()

    async def _get_metrics(self, http_request: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self._collector), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )


def _create_json_response(body: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type=JSON_MEDIA_TYPE)


def _create_error_response(http_request: web.Request, error: ApiError) -> web.Response:
    body = error.encode_body(get_error_encoder(http_request.path))
    return web.Response(body=body, status=error.status, headers=error.headers)
