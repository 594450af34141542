"""The latest known version of every LLMService and of every object that has its label.

Watch events, the responses to the operator's writes and periodic lists update it in any order. The higher
resourceVersion wins, so the operator always reads its own writes.
"""

import time
from collections import defaultdict
from typing import NamedTuple

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import KIND
from pagetide_operator.manifests.common import SERVICE_LABEL


class NamespacedName(NamedTuple):
    namespace: str
    name: str


def get_key(target: Object) -> NamespacedName:
    return NamespacedName(target["metadata"]["namespace"], target["metadata"]["name"])


def get_service_key(target: Object) -> NamespacedName:
    """Return the key of the LLMService that `target` is or belongs to."""
    metadata = target["metadata"]
    name = metadata["name"] if target["kind"] == KIND else metadata.get("labels", {}).get(SERVICE_LABEL, "")
    return NamespacedName(metadata["namespace"], name)


class WatchCache:
    def __init__(self) -> None:
        self._objects: dict[str, dict[tuple[str, str], Object]] = defaultdict(dict)
        self._by_service: dict[tuple[str, NamespacedName], dict[str, Object]] = defaultdict(dict)
        # The versions of deleted objects, so that a stale update cannot restore one.
        self._tombstones: dict[str, dict[NamespacedName, int]] = defaultdict(dict)
        self.synced_at: dict[str, float] = {}  # When each kind's watch was last verified to be current.
        self._stale_since: dict[str, float] = {}

    def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return self._objects[kind].get((namespace, name))

    def get_service(self, key: NamespacedName) -> Object | None:
        """Return an LLMService, unless it is being deleted."""
        found = self._objects[KIND].get(key)
        return found if found and "deletionTimestamp" not in found["metadata"] else None

    def list_by_service(self, kind: str, service_key: NamespacedName) -> list[Object]:
        return list(self._by_service.get((kind, service_key), {}).values())

    def put(self, target: Object) -> bool:
        """Return whether `target` is newer than the cached version."""
        kind, key = target["kind"], get_key(target)
        cached = self._objects[kind].get(key)
        min_version = _get_version(cached) if cached else self._tombstones[kind].get(key, -1) + 1
        if _get_version(target) < min_version:
            return False
        self._remove(kind, key)
        metadata = {field: value for field, value in target["metadata"].items() if field != "managedFields"}
        target = self._objects[kind][key] = target | {"metadata": metadata}
        self._by_service[kind, get_service_key(target)][key.name] = target
        return not cached or _get_version(target) > min_version

    def delete(self, target: Object) -> None:
        kind, key = target["kind"], get_key(target)
        cached = self._objects[kind].get(key)
        if not cached or _get_version(cached) <= _get_version(target):
            self._remove(kind, key)
            self._tombstones[kind][key] = max(_get_version(target), self._tombstones[kind].get(key, 0))

    def apply_event(self, target: Object, *, is_deleted: bool) -> None:
        """A watch event also shows that the watch of its kind is not stalled."""
        self._stale_since.pop(target["kind"], None)
        if is_deleted:
            self.delete(target)
        else:
            self.put(target)

    def resync(self, kind: str, listed: list[Object], list_version: int) -> set[NamespacedName]:
        """Apply a complete list, and return the services whose cached objects were stale.

        Kopf lists again after a broken watch, but reports no deletions that it missed.
        """
        keys = set(map(get_key, listed))
        deleted = [
            cached
            for key, cached in self._objects[kind].items()
            if key not in keys and _get_version(cached) <= list_version
        ]
        updated = list(filter(self.put, listed))
        self._tombstones[kind] = {
            key: version
            for key, version in self._tombstones[kind].items()
            if version > list_version or key in keys
        }
        for cached in deleted:
            self.delete(cached)
        if kind not in self._stale_since:
            if updated and kind in self.synced_at:  # The next watch event clears this.
                self._stale_since[kind] = time.monotonic()
            else:
                self.synced_at[kind] = time.time()
        return set(map(get_service_key, updated + deleted))

    def list_stalled_kinds(self, timeout: float) -> list[str]:
        """Return the kinds whose watch missed a change, and then had no event for `timeout` seconds."""
        return [kind for kind, since in self._stale_since.items() if time.monotonic() - since >= timeout]

    def _remove(self, kind: str, key: NamespacedName) -> None:
        if cached := self._objects[kind].pop(key, None):
            index_key = kind, get_service_key(cached)
            del self._by_service[index_key][key.name]
            if not self._by_service[index_key]:
                del self._by_service[index_key]


def _get_version(target: Object) -> int:
    return int(target["metadata"]["resourceVersion"])
