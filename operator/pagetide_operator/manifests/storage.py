"""The servers' volumes, and the cache PersistentVolumeClaim that the operator creates."""

from dataclasses import dataclass

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import Cache, Spec
from pagetide_operator.manifests import common, pod, sizing

MODEL_DIRECTORY = "/model"
CLAIM_SUFFIX = "-cache"
HF_HOME = "/cache/huggingface"  # Must match the Dockerfile.


@dataclass
class PodVolumes:
    volumes: list[Object]
    mounts: list[Object]


def build_volumes(owner: Object, spec: Spec, cache: Cache | None) -> PodVolumes:
    sources: dict[str, Object] = {"tmp": {"emptyDir": {}}, "cache": {"emptyDir": {}}}
    mounts: list[Object] = [{"name": "tmp", "mountPath": "/tmp"}, {"name": "cache", "mountPath": "/cache"}]
    if spec.world_size > 1:  # NCCL needs more than the default 64 MiB of /dev/shm.
        sources["shm"] = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{spec.world_size}Gi"}}
        mounts.insert(0, {"name": "shm", "mountPath": "/dev/shm"})
    if cache:
        name = cache.claim_name or owner["metadata"]["name"] + CLAIM_SUFFIX
        sources["cache"] = {"persistentVolumeClaim": {"claimName": name}}
        # Write access to compiled kernels is code execution in the pods that load them. So they are shared
        # neither with another service, nor between pods that have different Secrets.
        secrets = [variable for variable in pod.build_env(spec).values() if "valueFrom" in variable]
        mounts[-1]["subPath"] = f"services/{owner['metadata']['uid']}/{pod.compute_digest(secrets)}"
        # HF_HOME needs its own mount: the runtime would create it, owned by root, as the parent of `hub`.
        # It holds Xet's logs and scratch files, which no other pod needs.
        sources["huggingface"] = {"emptyDir": {}}
        mounts.append({"name": "huggingface", "mountPath": HF_HOME})
        mounts.append({"name": "cache", "mountPath": f"{HF_HOME}/hub", "subPath": "hub"})
    if volume := spec.model.volume:
        # A pod cannot name one claim in two volumes.
        is_cache = cache and cache.claim_name == volume.claim_name
        if not is_cache:
            sources["model"] = {"persistentVolumeClaim": {"claimName": volume.claim_name, "readOnly": True}}
        mounts.append(
            {"name": "cache" if is_cache else "model", "mountPath": MODEL_DIRECTORY, "readOnly": True}
        )
    return PodVolumes([{"name": name} | source for name, source in sources.items()], mounts)


def list_claim_names(template: Object) -> list[str]:
    sources = (volume.get("persistentVolumeClaim") for volume in template["spec"]["volumes"])
    return [source["claimName"] for source in sources if source]


def build_claim(owner: Object, spec: Spec, cache: Cache, live: Object | None) -> Object:
    """Defaults apply only at creation, because a claim is mostly immutable and cannot shrink."""
    default = {
        "accessModes": ["ReadWriteMany"],
        "resources": {"requests": {"storage": f"{2 * sizing.estimate_download_gib(spec)}Gi"}},
    }
    existing = {
        key: live["spec"][key] for key in (*default, "storageClassName") if live and key in live["spec"]
    }
    requested = {
        "accessModes": cache.access_mode and [cache.access_mode],
        "resources": cache.size and {"requests": {"storage": cache.size}},
        "storageClassName": cache.storage_class_name,
    }
    specified = {key: value for key, value in requested.items() if value}
    fields = default | (existing | specified if spec.cache else specified | existing)
    return common.build_child(owner, "v1", "PersistentVolumeClaim", CLAIM_SUFFIX, spec=fields)
