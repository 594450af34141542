"""The router process: discovers backends, serves, and drains on a signal."""

import asyncio
import gc
import logging
import signal
import time

import aiohttp
from aiohttp import web

from pagetide.config.http import KEEP_ALIVE_SECONDS
from pagetide.config.router import RouterConfig
from pagetide.http.connections import SendTimeoutMonitor
from pagetide.http.drain import FINAL_WRITE_SECONDS, Drain
from pagetide.http.listener import Listener
from pagetide.logs import omit_error_text
from pagetide.protocol.router import VERSION_HEADERS
from pagetide.router.app import Router
from pagetide.router.prefill import PrefillRouter
from pagetide.router.registry import PoolRegistry

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_DRAIN_IDLE_SECONDS = 1.0  # Requests keep arriving until the load balancer has seen the drain.
_BACKLOG = 4096


class _DrainFinished(Exception):
    """Cancels the tasks that watch the backends."""


async def run_router(config: RouterConfig, listener: Listener) -> None:
    logging.getLogger("aiohttp.server").addFilter(omit_error_text)
    discoveries = {}
    for service in config.service, config.prefill_service:
        if service and config.namespace:
            from pagetide.router.discovery import EndpointDiscovery  # slow to import

            discoveries[service] = await EndpointDiscovery.from_environment(service, config.namespace)
    auth_headers = {"Authorization": f"Bearer {config.api_key[0].strip()}"} if config.api_key else {}
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=auth_headers | VERSION_HEADERS,
        timeout=aiohttp.ClientTimeout(),  # None, because load reports are the heartbeat.
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    try:
        async with session, asyncio.TaskGroup() as tasks:

            def create_registry(urls: set[str], service: str | None) -> PoolRegistry:
                registry = PoolRegistry(config, session, tasks)
                if service:
                    tasks.create_task(discoveries[service].watch_endpoints(registry.set_backend_urls))
                else:
                    registry.set_backend_urls(urls)
                return registry

            registry, prefill = create_registry(config.backend_urls, config.service), None
            if config.prefill_urls or config.prefill_service:
                prefill_registry = create_registry(config.prefill_urls, config.prefill_service)
                prefill = PrefillRouter(config, prefill_registry, registry)
            await _serve_until_drained(config, listener, registry, prefill)
            raise _DrainFinished
    except* _DrainFinished:
        pass


async def _serve_until_drained(
    config: RouterConfig, listener: Listener, registry: PoolRegistry, prefill: PrefillRouter | None
) -> None:
    router = Router(config, registry, prefill)
    runner = web.AppRunner(
        router.create_app(),
        handler_cancellation=True,  # propagates a client's disconnect to its backend
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=KEEP_ALIVE_SECONDS,
        shutdown_timeout=FINAL_WRITE_SECONDS,
    )
    await runner.setup()
    server = runner.server
    assert server

    def get_transports() -> list[asyncio.Transport]:
        return [connection.transport for connection in server.connections if connection.transport]

    drain = Drain(config, listener.socket, lambda: router.num_open_requests, get_transports)

    def handle_signal(signal_number: int) -> None:
        if drain.handle_signal(signal_number):
            router.is_draining, router.last_active_time = True, time.monotonic()

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, handle_signal, signal_number)
    url = listener.listen()
    for listening_socket in listener.duplicate_sockets():
        await web.SockSite(runner, listening_socket, backlog=_BACKLOG).start()
    gc.freeze()
    logger.info("Routing at %s", url)

    send_timeout_monitor = SendTimeoutMonitor(config.send_timeout)
    while not drain.is_expired:
        now = time.monotonic()
        if router.is_draining and drain.is_flushed and now > router.last_active_time + _DRAIN_IDLE_SECONDS:
            break
        registry.expire_requests(now)
        if prefill:
            prefill.expire_requests(now)
        send_timeout_monitor.reset_stalled_connections(get_transports())
        await asyncio.sleep(_TICK_SECONDS)
    router.shutdown_scopes.cancel_all()
    await drain.flush_or_reset()
    await runner.cleanup()
    await drain.wait_until_acknowledged()
