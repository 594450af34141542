"""The operator's side of commit pinning, which pagetide/protocol/commit_pinning.py describes."""

import contextlib
import json

import aiohttp
from yarl import URL

from pagetide.protocol.commit_pinning import PROPOSAL_PATH
from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import Spec
from pagetide_operator.controllers.llmservice.children import Children
from pagetide_operator.controllers.llmservice.pod_errors import ConditionReason
from pagetide_operator.controllers.llmservice.pods import is_ready, is_running
from pagetide_operator.kube.client import KubeClient
from pagetide_operator.manifests import pinning
from pagetide_operator.manifests.common import PORT

_TIMEOUT = aiohttp.ClientTimeout(total=2)
_MAX_BYTES = 4096


def select_commits(recorded: dict[str, str], specs: list[Spec]) -> dict[str, str]:
    """Return the commits that `specs` still need. A revision that is a commit maps to itself."""
    models = [model for spec in specs for model in pinning.list_hub_models(spec)]
    commits = {model: recorded.get(model, model.partition("@")[2]) for model in models}
    return {model: commit for model, commit in commits.items() if pinning.COMMIT_PATTERN.fullmatch(commit)}


def list_starting_pods(pods: list[Object]) -> list[Object]:
    """Return the pods that may be waiting for a commit."""
    return [pod for pod in pods if is_running(pod) and not is_ready(pod) and "podIP" in pod["status"]]


async def publish_commits(
    kube: KubeClient, children: Children, owner: Object, commits: dict[str, str], pods: list[Object]
) -> None:
    if not commits:
        await children.delete(children.get("ConfigMap", pinning.CONFIG_MAP_SUFFIX))
        return
    await children.apply(pinning.build_config_map(owner, commits))
    annotation = {pinning.ANNOTATION: pinning.encode_commits(commits)}
    for pod in list_starting_pods(pods):
        if not annotation.items() <= pod["metadata"].get("annotations", {}).items():
            await kube.set_annotations(pod, annotation)


async def fetch_proposal(
    http: aiohttp.ClientSession, pod: Object, models: list[str]
) -> dict[str, str] | ConditionReason:
    """Return the commit that `pod` proposes for one of `models`, if any. Its response is untrusted."""
    url = URL.build(scheme="http", host=pod["status"]["podIP"], port=PORT, path=PROPOSAL_PATH)
    try:
        with contextlib.suppress(aiohttp.ClientError, ValueError, RecursionError):
            async with http.get(
                url, timeout=_TIMEOUT, allow_redirects=False, auto_decompress=False
            ) as response:
                if (response.content_length or _MAX_BYTES) < _MAX_BYTES:
                    match json.loads(await response.read()):
                        case {"model": str(model), "commit": str(commit)} if model in models:
                            return {model: commit} if pinning.COMMIT_PATTERN.fullmatch(commit) else {}
    except TimeoutError:
        message = (
            f"The operator must reach port {PORT} of {pod['metadata']['name']} to pin the model's commit"
        )
        return ConditionReason("Unreachable", f"{message}: check your NetworkPolicies")
    return {}
