"""Finds a Service's pods through its EndpointSlices."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Self

from kubernetes.aio.client import ApiClient, ApiException, Configuration, DiscoveryV1Api, V1EndpointSlice
from kubernetes.aio.config import ConfigException
from kubernetes.aio.watch import Watch

from pagetide.config.kubernetes_client import load_configuration
from pagetide.errors import StartupError
from pagetide.sockets import format_address

logger = logging.getLogger(__name__)

# Each watch ends after this long, and a new list then repairs any missed event.
RESYNC_SECONDS = 30
_REQUEST_TIMEOUT_SECONDS = RESYNC_SECONDS + 5
_MIN_LIST_INTERVAL_SECONDS = 1.0
_STATUS_RESOURCE_VERSION_EXPIRED = 410


class EndpointDiscovery:
    def __init__(self, service: str, namespace: str, configuration: Configuration) -> None:
        self._configuration = configuration
        self._namespace = namespace
        self._label_selector = f"kubernetes.io/service-name={service}"

    @classmethod
    async def from_environment(cls, service: str, namespace: str) -> Self:
        try:
            configuration = await load_configuration()
        except ConfigException as error:
            raise StartupError(
                f"--service needs a cluster: run in a pod, or set KUBECONFIG. {error}"
            ) from None
        return cls(service, namespace, configuration)

    async def watch_endpoints(self, set_urls: Callable[[set[str]], None]) -> None:
        """While the API server is unavailable, the URLs that were set last stay in effect."""
        async with ApiClient(self._configuration) as client:
            while True:
                min_interval = asyncio.create_task(asyncio.sleep(_MIN_LIST_INTERVAL_SECONDS))
                try:
                    await self._list_and_watch(client, set_urls)
                except ApiException as error:
                    if error.status != _STATUS_RESOURCE_VERSION_EXPIRED:
                        detail = error.body or error.reason
                        logger.warning("Cannot watch EndpointSlices: status %s: %.500s", error.status, detail)
                except Exception as error:  # Exiting would break every open stream.
                    logger.warning("Cannot watch EndpointSlices: %s", str(error) or type(error).__name__)
                await min_interval

    async def _list_and_watch(self, client: ApiClient, set_urls: Callable[[set[str]], None]) -> None:
        list_slices = DiscoveryV1Api(client).list_namespaced_endpoint_slice
        listing = await list_slices(
            self._namespace, label_selector=self._label_selector, _request_timeout=_REQUEST_TIMEOUT_SECONDS
        )
        slices = {item.metadata.name: item for item in listing.items}
        set_urls(get_ready_urls(slices.values()))
        async with Watch().stream(
            list_slices,
            self._namespace,
            label_selector=self._label_selector,
            resource_version=listing.metadata.resource_version,
            timeout_seconds=RESYNC_SECONDS,
            _request_timeout=_REQUEST_TIMEOUT_SECONDS,
        ) as events:
            async for event in events:
                item = event["object"]
                if event["type"] == "DELETED":
                    slices.pop(item.metadata.name, None)
                else:
                    slices[item.metadata.name] = item
                set_urls(get_ready_urls(slices.values()))


def get_ready_urls(slices: Iterable[V1EndpointSlice]) -> set[str]:
    """Terminating pods are excluded: they count as ready if their Service publishes unready addresses."""
    urls = set()
    address_types: dict[str, str] = {}  # by pod UID
    # A dual-stack Service lists each pod in a slice of each family, and a pod must count once. IPv4 comes
    # first, since a server with --host 0.0.0.0 accepts nothing else.
    for item in sorted(slices, key=lambda item: item.address_type == "IPv6"):
        if not item.ports or (port := item.ports[0].port) is None:
            continue
        for endpoint in item.endpoints or ():
            conditions, host = endpoint.conditions, endpoint.addresses[0]
            pod_uid = (endpoint.target_ref and endpoint.target_ref.uid) or host
            if address_types.setdefault(pod_uid, item.address_type) != item.address_type:
                continue
            if conditions is None or (conditions.ready is not False and not conditions.terminating):
                urls.add(f"http://{format_address(host, port)}")
    return urls
