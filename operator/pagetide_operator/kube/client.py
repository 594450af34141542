"""The operator's calls to the Kubernetes API, on plain dictionaries. Every write also updates `cache`.

It uses the library's dynamic client, because importing the typed APIs triples the operator's memory.
"""

import asyncio
from collections.abc import Awaitable
from http import HTTPStatus
from typing import cast

import aiohttp
import kopf
import msgspec
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.aio.dynamic import DynamicClient, Resource
from kubernetes.aio.dynamic.exceptions import DynamicApiError

from pagetide.config.kubernetes_client import is_in_cluster
from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import GROUP, KIND, PLURAL, VERSION
from pagetide_operator.kube.watch_cache import NamespacedName, WatchCache
from pagetide_operator.manifests.common import SERVICE_LABEL


def _define_resource(kind: str, plural: str, group: str = "", version: str = "v1") -> Resource:
    prefix = "apis" if group else "api"
    return Resource(prefix=prefix, group=group, api_version=version, kind=kind, name=plural, namespaced=True)


# Listed here because the library's discovery writes a cache file, and the operator's root is read-only.
RESOURCES = {
    resource.kind: resource
    for resource in (
        _define_resource(KIND, PLURAL, GROUP, VERSION),
        _define_resource("ConfigMap", "configmaps"),
        _define_resource("ControllerRevision", "controllerrevisions", "apps"),
        _define_resource("Deployment", "deployments", "apps"),
        _define_resource("NetworkPolicy", "networkpolicies", "networking.k8s.io"),
        _define_resource("PersistentVolumeClaim", "persistentvolumeclaims"),
        _define_resource("Pod", "pods"),
        _define_resource("PodDisruptionBudget", "poddisruptionbudgets", "policy"),
        _define_resource("Role", "roles", "rbac.authorization.k8s.io"),
        _define_resource("RoleBinding", "rolebindings", "rbac.authorization.k8s.io"),
        _define_resource("Service", "services"),
        _define_resource("ServiceAccount", "serviceaccounts"),
    )
}
_MERGE_PATCH = "application/merge-patch+json"
_TIMEOUT_SECONDS = 30
_MAX_CONCURRENT_REQUESTS = 16  # With more, all of them time out on a busy API server.


class ApiError(Exception):
    """Has only the API server's message, for conditions. The library's error adds headers and a traceback."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


TRANSIENT_ERRORS = (ApiError, aiohttp.ClientError, TimeoutError)


def post_event(owner: Object, type: str, reason: str, message: str) -> None:
    """Kopf sends the Event in the background."""
    kopf.event(kopf.Body(cast(kopf.RawBody, owner)), type=type, reason=reason, message=message)


class KubeClient:
    def __init__(self, configuration: Configuration) -> None:
        self._client = DynamicClient(ApiClient(configuration))
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self.cache = WatchCache()
        self._unwatched: dict[tuple[str, str, str], Object] = {}

    async def aclose(self) -> None:
        await self._client.client.close()

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return await _ignore_not_found(self._send_request("GET", RESOURCES[kind].path(name, namespace)))

    async def get_cached(self, kind: str, namespace: str, name: str) -> Object | None:
        """Return an object that may be unwatched. It can be as stale as the last `resync`."""
        key = kind, namespace, name
        found = self.cache.get(*key) or self._unwatched.get(key)
        if not found and (found := await self.get(*key)):
            self._unwatched[key] = found
        return found

    async def resync(self, kind: str, namespace: str | None) -> set[NamespacedName]:
        """List `kind` into the cache, and return the services whose cached objects were stale."""
        self._unwatched.clear()
        path = RESOURCES[kind].path(namespace=namespace)
        response = await self._send_request(
            "GET", path, label_selector=None if kind == KIND else SERVICE_LABEL
        )
        listed = [{"apiVersion": response["apiVersion"], "kind": kind} | item for item in response["items"]]
        return self.cache.resync(kind, listed, int(response["metadata"]["resourceVersion"]))

    async def apply(self, manifest: Object, live: Object | None) -> Object:
        """Server-side apply onto `live`. Fails if a different object now has the name."""
        # No stored object has version 1, and the API server ignores the version when it creates one.
        precondition = {"uid": live["metadata"]["uid"]} if live else {"resourceVersion": "1"}
        body = manifest | {"metadata": manifest["metadata"] | precondition}
        applied = await self._patch(
            _get_path(body), body, "application/apply-patch+yaml", force_conflicts=True
        )
        self.cache.put(applied)
        return applied

    async def set_annotations(self, target: Object, annotations: dict[str, str]) -> None:
        """Does nothing if `target` has been deleted."""
        body = {"metadata": {"uid": target["metadata"]["uid"], "annotations": annotations}}
        if patched := await _ignore_not_found(self._patch(_get_path(target), body, _MERGE_PATCH)):
            self.cache.put(patched)

    async def set_replicas(self, target: Object, replicas: int, *, if_unmodified: bool = False) -> Object:
        preconditions = ("uid", "resourceVersion") if if_unmodified else ("uid",)
        metadata, spec = target["metadata"], {"replicas": replicas}
        body = {"metadata": {key: metadata[key] for key in preconditions}, "spec": spec}
        scale = await self._patch(f"{_get_path(target)}/scale", body, _MERGE_PATCH)
        # The response is a Scale, so cache the expected object until the watch delivers the real one.
        version = scale["metadata"]["resourceVersion"]
        metadata = metadata | {"resourceVersion": version, "generation": metadata["generation"] + 1}
        scaled = target | {"metadata": metadata, "spec": target["spec"] | spec}
        self.cache.put(scaled)
        return scaled

    async def set_status(self, target: Object, status: Object) -> None:
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": target["metadata"]["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        self.cache.put(await self._patch(f"{_get_path(target)}/status", patch, "application/json-patch+json"))

    async def delete(self, target: Object) -> None:
        """Fails if a different object now has the name."""
        options = {"preconditions": {"uid": target["metadata"]["uid"]}}
        await _ignore_not_found(self._send_request("DELETE", _get_path(target), options))
        self.cache.delete(target)

    async def _patch(self, path: str, body: object, content_type: str, **options: object) -> Object:
        return await self._send_request(
            "PATCH", path, body, content_type=content_type, field_manager="pagetide", **options
        )

    async def _send_request(self, method: str, path: str, body: object = None, **options: object) -> Object:
        try:
            async with self._semaphore:
                response = await self._client.request(
                    method, path, body, serialize=False, _request_timeout=_TIMEOUT_SECONDS, **options
                )
                return msgspec.json.decode(await response.read())
        except DynamicApiError as error:
            if error.status == HTTPStatus.UNAUTHORIZED and is_in_cluster():  # The token was rotated early.
                config.load_incluster_config(self._client.configuration)
            raise ApiError(error.status, _parse_error_message(error.body or "")) from None


def _parse_error_message(body: str) -> str:
    try:
        return msgspec.json.decode(body)["message"]
    except ValueError, KeyError:  # A proxy, or an API server that is starting, responds in plain text.
        return body.strip()


async def _ignore_not_found(request: Awaitable[Object]) -> Object | None:
    try:
        return await request
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise


def _get_path(target: Object) -> str:
    return RESOURCES[target["kind"]].path(target["metadata"]["name"], target["metadata"]["namespace"])
