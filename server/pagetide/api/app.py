"""The ASGI application: its routes, authentication and error responses."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from pagetide.api.admission import AdmissionController
from pagetide.api.dialect import encode_json
from pagetide.api.engine_client import EngineClient
from pagetide.api.handler import RequestHandler
from pagetide.api.metrics import ServerMetrics
from pagetide.api.openai.schemas import ModelCard, ModelList, Version
from pagetide.api.openapi import build_openapi_document
from pagetide.api.request_parser import RequestParser
from pagetide.api.transports import RoutedTransportFactory, create_direct_transport
from pagetide.config.server import ServerConfig
from pagetide.errors import InvalidRequestError
from pagetide.http.auth import Authenticator
from pagetide.http.errors import ApiError
from pagetide.inputs.processor import InputProcessor
from pagetide.protocol.endpoints import ENDPOINTS, JSON_MEDIA_TYPE, get_error_encoder
from pagetide.protocol.router import PATH_PREFIX, REPORTS_PATH, VERSION_HEADERS


def create_app(
    config: ServerConfig,
    input_processor: InputProcessor,
    engine: EngineClient,
    parser: RequestParser,
    metrics: ServerMetrics,
    admission: AdmissionController | None,
    kv_transfer_params: str,
) -> FastAPI:
    """`admission` is None without --behind-router, and the routed routes then do not exist."""
    # FastAPI's own OpenAPI document would lack the bodies, which `RequestHandler` reads.
    app = FastAPI(version=version("pagetide"), openapi_url=None)
    for exception_type in (ApiError, InvalidRequestError, HTTPException, Exception):
        app.add_exception_handler(exception_type, _handle_exception)
    if config.api_key:
        app.add_middleware(_AuthMiddleware, config.api_key)
    start_time = int(time.time())

    create_handler = partial(
        RequestHandler,
        engine=engine,
        parser=parser,
        input_processor=input_processor,
        model_name=config.served_model_name[0],
    )
    for path, endpoint in ENDPOINTS.items():
        handler = create_handler(endpoint, partial(create_direct_transport, config.max_body_bytes))
        app.routes.append(Route(path, handler, methods=["POST"]))

    if admission:
        factory = RoutedTransportFactory(
            config.max_body_bytes, admission, input_processor, kv_transfer_params
        )
        for path, endpoint in ENDPOINTS.items():
            if endpoint.generates:  # A router forwards the others to their direct routes.
                handler = create_handler(endpoint, factory.create_transport)
                app.routes.append(Route(PATH_PREFIX + path, handler, methods=["POST"]))

        @app.get(REPORTS_PATH)
        async def stream_load_reports() -> Response:
            return StreamingResponse(admission.stream_reports(), headers=VERSION_HEADERS)

        @app.exception_handler(msgspec.DecodeError)
        async def handle_decode_error(request: Request, error: msgspec.DecodeError) -> Response:
            message = f"The routed request or its resume log is malformed: {error}."
            return _create_error_response(request.scope, ApiError(400, message))

    @app.get("/v1/models")
    async def list_models() -> Response:
        max_model_len = input_processor.info.max_model_len
        cards = [
            ModelCard(name, "model", start_time, "pagetide", max_model_len)
            for name in config.served_model_name
        ]
        return _create_json_response(ModelList("list", cards))

    @app.get("/health")
    async def check_liveness() -> Response:
        """It still succeeds during a drain."""
        if not engine.is_alive:
            raise ApiError(503, "The engine is not running.")
        return Response()

    @app.get("/ready")
    async def check_readiness() -> Response:
        engine.check_ready()
        return Response()

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(metrics.render_text(engine.get_stats()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/version")
    async def get_version() -> Response:
        return _create_json_response(Version(app.version))

    @app.get("/openapi.json")
    def get_openapi_document() -> Response:
        return _create_json_response(build_openapi_document(app.version, has_api_key=bool(config.api_key)))

    return app


class _AuthMiddleware:
    """Plain ASGI middleware, so that it covers every path, reads no body and does not hide disconnects."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._authenticator = Authenticator(api_keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        try:
            scope["tenant"] = self._authenticator.authenticate(scope["path"], authorization)
        except ApiError as error:
            await _create_error_response(scope, error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


async def _handle_exception(request: Request, exception: Exception) -> Response:
    headers = None
    match exception:
        case ApiError():
            error = exception
        case InvalidRequestError():
            error = ApiError(400, str(exception), exception.param)
        case HTTPException():
            error, headers = ApiError(exception.status_code, exception.detail), exception.headers
        case _:
            error = ApiError(500, "Internal server error. See the server's log.")
    return _create_error_response(request.scope, error, headers)


def _create_error_response(
    scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None
) -> Response:
    encoder = get_error_encoder(scope["path"].removeprefix(PATH_PREFIX))
    return Response(error.encode_body(encoder), error.status, {**error.headers, **(headers or {})})


def _create_json_response(body: object) -> Response:
    return Response(encode_json(body), media_type=JSON_MEDIA_TYPE)
