"""Runs the HTTP server: serve, drain on a signal, and exit if the engine dies or hangs."""

import asyncio
import gc
import logging
import socket
import sys
from types import FrameType

import uvicorn
import uvloop
from fastapi import FastAPI

from pagetide.api.admission import AdmissionController
from pagetide.api.app import create_app
from pagetide.api.engine_client import EngineClient
from pagetide.api.engine_process import EngineProcess
from pagetide.api.metrics import ServerMetrics
from pagetide.api.request_parser import RequestParser
from pagetide.api.resumption import extend_fingerprint
from pagetide.config.http import KEEP_ALIVE_SECONDS
from pagetide.config.server import ServerConfig
from pagetide.http.connections import SendTimeoutMonitor
from pagetide.http.drain import FINAL_WRITE_SECONDS, Drain
from pagetide.http.errors import ApiError
from pagetide.http.listener import Listener
from pagetide.inputs.processor import InputProcessor
from pagetide.logs import omit_error_text
from pagetide.protocol.exit_reasons import format_exit_message

logger = logging.getLogger(__name__)

# How long a busy thread can hold the GIL while the event loop waits. Python's default is 5 ms.
_GIL_SWITCH_SECONDS = 0.0005


def serve(
    config: ServerConfig,
    input_processor: InputProcessor,
    process: EngineProcess,
    listener: Listener,
    fingerprint: str | None,
) -> int:
    """Return the exit code. Only a routed server has a `fingerprint`."""
    info = input_processor.info
    model_name = config.served_model_name[0]
    metrics = ServerMetrics(model_name, info)
    engine = EngineClient(metrics, info.max_num_seqs + config.max_num_queued_reqs)
    admission = (
        AdmissionController(
            engine,
            input_processor.config,
            info,
            config.served_model_name,
            extend_fingerprint(fingerprint, info),
        )
        if fingerprint
        else None
    )
    parser = RequestParser(config.served_model_name)
    app = create_app(config, input_processor, engine, parser, metrics, admission, process.kv_transfer_params)
    server = _Server(app, config, listener, engine, parser, admission)
    logging.getLogger("uvicorn.error").addFilter(omit_error_text)
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)

    async def run_server() -> int:
        await engine.connect(process.socket)
        gc.freeze()
        gc.enable()
        logger.info("Serving %s at %s", model_name, listener.listen())
        await server.serve(listener.duplicate_sockets())
        if server.is_engine_hung:
            logger.error("The engine made no progress in %g s (--step-timeout).", config.step_timeout)
        elif not engine.is_alive:
            logger.error(format_exit_message(f"The engine {process.describe_exit()}.", process.exit_reason))
        return 0 if engine.is_alive else 1

    return uvloop.run(run_server())


class _Server(uvicorn.Server):
    """Unlike its base class, it keeps listening during a drain, to answer probes and scrapes."""

    def __init__(
        self,
        app: FastAPI,
        config: ServerConfig,
        listener: Listener,
        engine: EngineClient,
        parser: RequestParser,
        admission: AdmissionController | None,
    ) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http="httptools",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=FINAL_WRITE_SECONDS,
            )
        )
        self.is_engine_hung = False
        self._server_config = config
        self._engine = engine
        self._admission = admission
        self._drain = Drain(
            config,
            listener.socket,
            lambda: len(engine.generations) + parser.num_pending,
            self._get_transports,
        )
        self._send_timeout_monitor = SendTimeoutMonitor(config.send_timeout)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._drain.handle_signal(sig):
            self._engine.is_draining = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._drain.flush_or_reset()
        if self._admission:
            self._admission.close_report_streams()
        await super().shutdown(sockets)
        if self._engine.is_alive:  # Otherwise a fast restart matters more.
            await self._drain.wait_until_acknowledged()

    def _get_transports(self) -> list[asyncio.Transport]:
        return [connection.transport for connection in self.server_state.connections]

    async def on_tick(self, counter: int) -> bool:
        """Called ten times a second. Returning True stops the server."""
        engine = self._engine
        if counter % 10 == 0:
            self._send_timeout_monitor.reset_stalled_connections(self._get_transports())
        if self._admission:
            self._admission.broadcast_report()  # The heartbeat.
        if engine.get_stall_seconds() > self._server_config.step_timeout:
            self.is_engine_hung, engine.is_alive = True, False
            engine.fail_all(ApiError(500, "The engine stopped making progress."))
        if engine.is_draining and (self._drain.is_flushed or self._drain.is_expired):
            engine.fail_all(ApiError(503, "The server shut down before this request finished."))
            return True
        return not engine.is_alive or await super().on_tick(counter)
