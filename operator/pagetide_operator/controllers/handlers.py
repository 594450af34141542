"""Connects Kopf's watches to the cache, and to one controller for each LLMService.

Only event handlers are used. Kopf's timers and daemons would put a finalizer on every LLMService, which
then could not be deleted while the operator is down.
"""

import asyncio
import contextlib
import gc
import logging
from typing import Any, cast

import aiohttp
import kopf
from prometheus_client import REGISTRY

from pagetide.config.kubernetes_client import load_configuration
from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import KIND
from pagetide_operator.controllers.llmservice.controller import Context, Controller
from pagetide_operator.kube.client import RESOURCES, TRANSIENT_ERRORS, KubeClient
from pagetide_operator.kube.kopf_login import load_connection_info
from pagetide_operator.kube.watch_cache import NamespacedName, get_service_key
from pagetide_operator.logs import current_service
from pagetide_operator.manifests.common import SERVICE_LABEL
from pagetide_operator.metrics import OperatorCollector, ServiceMetrics
from pagetide_operator.monitoring import serve_monitoring
from pagetide_operator.settings import Settings

logger = logging.getLogger(__name__)

RESYNC_INTERVAL = 30  # Seconds.
_INITIAL_SYNC_ATTEMPTS = 10  # One second apart.


class ControllerManager:
    def __init__(self, context: Context, namespace: str | None) -> None:
        self._context, self._kube, self._namespace = context, context.kube, namespace
        self._running: dict[NamespacedName, Controller] = {}
        self._tasks: dict[NamespacedName, asyncio.Task[None]] = {}

    def get_service_metrics(self) -> dict[NamespacedName, ServiceMetrics]:
        return {key: controller.metrics for key, controller in self._running.items()}

    async def on_event(self, event: kopf.RawEvent, **_: Any) -> None:
        target = cast(Object, event["object"])
        self._kube.cache.apply_event(target, is_deleted=event["type"] == "DELETED")
        key = get_service_key(target)
        if target["kind"] == KIND and key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._run_controller(key))
        self._request_reconcile(key)

    async def resync(self) -> None:
        for kind in RESOURCES:
            for key in await self._kube.resync(kind, self._namespace):
                self._request_reconcile(key)

    async def fill_cache(self) -> None:
        """Helm creates the CRD and the RBAC objects just before the pod, so they may not be in effect yet."""
        for _ in range(_INITIAL_SYNC_ATTEMPTS - 1):
            with contextlib.suppress(*TRANSIENT_ERRORS):
                return await self.resync()
            await asyncio.sleep(1)
        return await self.resync()

    async def run_resync_loop(self) -> None:
        while True:
            await asyncio.sleep(RESYNC_INTERVAL)
            try:
                await self.resync()
            except TRANSIENT_ERRORS as error:
                logger.warning("Cache resync failed: %r", error)

    async def stop(self, **_: Any) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _request_reconcile(self, key: NamespacedName) -> None:
        if controller := self._running.get(key):
            controller.request_reconcile()

    async def _run_controller(self, key: NamespacedName) -> None:
        """An LLMService that is recreated under the same name gets a new controller."""
        current_service.set(key)
        try:
            while owner := self._kube.cache.get_service(key):
                self._running[key] = Controller(self._context, owner)
                await self._running[key].run()
        finally:
            self._running.pop(key, None)
            del self._tasks[key]


class _NullDiffBaseStorage(kopf.DiffBaseStorage):
    """Kopf would copy each event's object to compute a diff, which event handlers never receive."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def _get_kopf_selector(kind: str) -> tuple[str, str, str]:
    resource = RESOURCES[kind]
    return resource.group, resource.api_version, resource.name


def _build_kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.persistence.diffbase_storage = _NullDiffBaseStorage()
    settings.scanning.disabled = True  # It requires permission to watch every CRD and namespace.
    # Without these, a watch on a half-open connection would never be reopened.
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 30
    settings.networking.error_backoffs = [2] * 30  # The default backoff of up to 21 s delays recovery.
    settings.posting.reporting_component = settings.posting.reporting_instance = "pagetide"
    settings.posting.event_name_prefix = "pagetide-"
    for kind in RESOURCES:
        if kind != KIND:
            settings.watching.label_selectors[_get_kopf_selector(kind)] = SERVICE_LABEL
    return settings


async def run_operator(settings: Settings, namespace: str | None, health_port: int | None) -> None:
    configuration = await load_configuration()
    async with contextlib.AsyncExitStack() as stack:
        kube = await stack.enter_async_context(contextlib.aclosing(KubeClient(configuration)))
        # With no limit on connections, unresponsive replicas cannot block other scrapes.
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        controllers = ControllerManager(Context(kube, http, settings), namespace)
        await controllers.fill_cache()  # No controller may start before the cache has synced.
        if health_port:
            REGISTRY.register(OperatorCollector(controllers.get_service_metrics, kube.cache))
            await stack.enter_async_context(serve_monitoring(kube.cache, None, health_port))
        for kind in RESOURCES:
            kopf.on.event(*_get_kopf_selector(kind))(controllers.on_event)
        kopf.on.login()(load_connection_info)
        kopf.on.cleanup()(controllers.stop)
        resync_task = asyncio.create_task(controllers.run_resync_loop())
        stack.callback(resync_task.cancel)
        gc.freeze()  # Otherwise each full collection traverses the Kubernetes client's modules.
        scope = [namespace] if namespace else []
        await kopf.operator(
            settings=_build_kopf_settings(), namespaces=scope, clusterwide=not scope, standalone=True
        )
