"""The operator's /health and /metrics."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from pagetide_operator.kube.watch_cache import WatchCache

STALL_TIMEOUT = 120  # Seconds. Kopf retries first: it reopens a watch after 70 s without data.


@contextlib.asynccontextmanager
async def serve_monitoring(cache: WatchCache, host: str | None, port: int) -> AsyncIterator[None]:
    async def get_health(_: web.Request) -> web.Response:
        """An unreachable API server does not fail this check, because a restart would not help."""
        if kinds := cache.list_stalled_kinds(STALL_TIMEOUT):
            return web.Response(status=503, text=f"These watches are stalled: {', '.join(kinds)}")
        return web.Response(text="ok")

    async def get_metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/health", get_health), web.get("/metrics", get_metrics)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()
