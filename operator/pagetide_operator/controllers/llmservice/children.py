"""Applies and deletes one LLMService's objects, and modifies none that it does not own."""

from http import HTTPStatus

import msgspec

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.controllers.llmservice.pod_errors import ConditionReason
from pagetide_operator.kube.client import ApiError, KubeClient
from pagetide_operator.kube.watch_cache import get_key
from pagetide_operator.manifests import common

_REJECTION_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class Children:
    def __init__(self, kube: KubeClient, owner: Object) -> None:
        self._kube, self._owner = kube, owner
        self._owner_key = get_key(owner)
        self._fingerprints: dict[tuple[str, str], int] = {}
        self._conflicts: set[tuple[str, str]] = set()
        self.errors: list[ConditionReason] = []  # Why manifests could not be applied.

    def get(self, kind: str, suffix: str = "") -> Object | None:
        return self._get_owned(kind, self._owner_key.name + suffix)

    def list_owned(self, kind: str) -> list[Object]:
        labeled = self._kube.cache.list_by_service(kind, self._owner_key)
        return [child for child in labeled if common.is_owned_by(child, self._owner)]

    def has_name_conflict(self, manifest: Object) -> bool:
        """Whether `apply` last found an object of another owner with this name."""
        return _get_key(manifest) in self._conflicts

    async def apply(self, *manifests: Object) -> Object | None:
        """Apply `manifests` in order, and return the last object. Stop at one that cannot be created."""
        live = None
        for manifest in manifests:
            if not (live := await self._apply_if_changed(manifest)):
                break
        return live

    async def delete(self, *objects: Object | None) -> None:
        """`objects` are manifests or live objects."""
        for target in filter(None, objects):
            live = self._get_owned(*_get_key(target))
            if live and "deletionTimestamp" not in live["metadata"]:
                await self._kube.delete(live)
            self._fingerprints.pop(_get_key(target), None)

    def _get_owned(self, kind: str, name: str) -> Object | None:
        live = self._kube.cache.get(kind, self._owner_key.namespace, name)
        return live if live and common.is_owned_by(live, self._owner) else None

    async def _apply_if_changed(self, manifest: Object) -> Object | None:
        key = _get_key(manifest)
        live = self._get_owned(*key)
        if live and self._fingerprints.get(key) == _compute_fingerprint(manifest, live):
            return live
        try:
            live = await self._apply_if_owned(manifest, live)
        except ApiError as error:
            if error.status not in _REJECTION_STATUSES:
                raise
            self.errors.append(ConditionReason("Refused", str(error)))
            return live
        if live:
            self._fingerprints[key] = _compute_fingerprint(manifest, live)
        return live

    async def _apply_if_owned(self, manifest: Object, live: Object | None) -> Object | None:
        """The cache has only labeled objects. Name conflicts are rare, so apply first and GET on failure."""
        kind, name = key = _get_key(manifest)
        if key in self._conflicts:
            found = await self._kube.get(kind, self._owner_key.namespace, name)
        else:
            try:
                return await self._kube.apply(manifest, live)
            except ApiError:
                if live or not (found := await self._kube.get(kind, self._owner_key.namespace, name)):
                    raise
        if found and not common.is_owned_by(found, self._owner):
            self._conflicts.add(key)
            self.errors.append(
                ConditionReason("NameTaken", f"A {kind} named {name} exists and is not owned by this service")
            )
            return None
        self._conflicts.discard(key)
        # The name is available again, or the owned object lost its label.
        return await self._kube.apply(manifest, found)


def _get_key(manifest: Object) -> tuple[str, str]:
    return manifest["kind"], manifest["metadata"]["name"]


def _compute_fingerprint(manifest: Object, live: Object) -> int:
    """While this stays the same, applying again would change nothing."""
    metadata = [
        _select_keys(manifest["metadata"].get(part, {}), live["metadata"].get(part, {}))
        for part in ("labels", "annotations")
    ]
    content = {
        field: _select_keys(manifest[field], live.get(field)) for field in manifest.keys() - {"metadata"}
    }
    return hash(msgspec.json.encode([manifest, metadata, content], order="sorted"))


def _select_keys(desired: object, live: object) -> object:
    """Keep only the keys that the manifest has, so that scaling a Deployment does not count as a change."""
    if isinstance(desired, dict) and isinstance(live, dict):
        return {key: live.get(key) for key in desired}
    return live
