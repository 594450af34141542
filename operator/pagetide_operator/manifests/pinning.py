"""The objects and pod fields of commit pinning, which pagetide/protocol/commit_pinning.py describes."""

import json
import re

from pagetide.protocol.commit_pinning import COMMITS_VARIABLE, CONFIG_VARIABLE, PinningConfig, get_model_key
from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import GROUP, Spec
from pagetide_operator.manifests import common, pod

ANNOTATION = f"{GROUP}/commits"
CONFIG_MAP_SUFFIX = "-commits"
COMMIT_PATTERN = re.compile("[0-9a-f]{40}")
MOUNT = {"name": "commits", "mountPath": "/etc/pagetide", "readOnly": True}
VOLUME = {
    "name": "commits",
    "downwardAPI": {
        "items": [{"path": "commits", "fieldRef": {"fieldPath": f"metadata.annotations['{ANNOTATION}']"}}]
    },
}


def list_hub_models(spec: Spec) -> list[str]:
    """Return the keys (NAME@REVISION) of the models that `spec` loads from the Hub."""
    keys = [] if spec.model.volume else [get_model_key(spec.model.name, spec.model.revision)]
    if (draft := spec.engine.speculative) and draft.model and not draft.model.startswith("/"):
        keys.append(get_model_key(draft.model, draft.revision))
    return keys


def list_mutable_models(spec: Spec) -> list[str]:
    """Return the keys of the Hub models whose revision is a branch or a tag, not a commit."""
    return [key for key in list_hub_models(spec) if not COMMIT_PATTERN.fullmatch(key.partition("@")[2])]


def build_env(owner: Object, spec: Spec) -> dict[str, Object]:
    config = PinningConfig(
        models=list_mutable_models(spec),
        host=common.HOST,
        port=common.PORT,
        file=f"{MOUNT['mountPath']}/commits",
    )
    source = {"name": owner["metadata"]["name"] + CONFIG_MAP_SUFFIX, "key": "commits", "optional": True}
    return {
        CONFIG_VARIABLE: pod.build_env_var(CONFIG_VARIABLE, json.dumps(config)),
        COMMITS_VARIABLE: {"name": COMMITS_VARIABLE, "valueFrom": {"configMapKeyRef": source}},
    }


def build_config_map(owner: Object, commits: dict[str, str]) -> Object:
    data = {"commits": encode_commits(commits)}
    return common.build_child(owner, "v1", "ConfigMap", CONFIG_MAP_SUFFIX, data=data)


def encode_commits(commits: dict[str, str]) -> str:
    return json.dumps(commits, sort_keys=True)
