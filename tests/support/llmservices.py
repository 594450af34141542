"""LLMServices, pods and a fake API server, for the operator's tests."""

import argparse
import asyncio
import itertools

from kubernetes.aio.client import Configuration

from pagetide.config import options
from pagetide.config.router import RouterConfig
from pagetide.router import command as route_command
from pagetide_operator.api.v1alpha1.spec import KIND, Spec
from pagetide_operator.controllers.llmservice.reconciler import Reconciler
from pagetide_operator.kube.client import RESOURCES, ApiError, KubeClient
from pagetide_operator.manifests import router
from pagetide_operator.manifests.common import TEMPLATE_LABEL
from pagetide_operator.settings import Settings

OWNER = {"metadata": {"name": "chat", "namespace": "team", "uid": "1"}}
SETTINGS = Settings("cpu-image", "cuda-image", "router-image")
KINDS = {resource.name: kind for kind, resource in RESOURCES.items()}


def build_spec(spec):
    return Spec.model_validate({"model": {"name": "org/model"}} | spec)


def build_router_pod_spec(**spec):
    return router.build_template(OWNER, build_spec(spec), SETTINGS, {})["spec"]


def get_router_config(**spec):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    route_command.add_arguments(parser)
    subcommand, *arguments = build_router_pod_spec(**spec)["containers"][0]["args"]
    assert subcommand == "route"
    return options.build_config(RouterConfig, vars(parser.parse_args(arguments)))


def build_running_pod(name):
    status = {"conditions": [{"type": "Ready", "status": "True"}], "podIP": name}
    status["containerStatuses"] = [{"name": "server", "started": True}]
    return {"metadata": {"name": name, "uid": name}, "spec": {}, "status": status}


def build_pod(template, *, created="2030-01-01T11:50:00Z", ready=False, scheduling_error=None, **container):
    metadata = {"labels": {TEMPLATE_LABEL: template}, "creationTimestamp": created}
    if scheduling_error:
        condition = {"type": "PodScheduled", "status": "False", "message": scheduling_error}
        return {"metadata": metadata, "spec": {}, "status": {"conditions": [condition]}}
    status = {
        "startTime": created,
        "conditions": [{"type": "Ready", "status": str(ready)}],
        "containerStatuses": [{"name": "server", "image": "i", "state": {"running": {}}} | container],
    }
    return {"metadata": metadata, "spec": {"nodeName": "node"}, "status": status}


class FakeCluster(KubeClient):
    """One LLMService, in an API server that only stores objects and checks their versions."""

    def __init__(self, *existing_keys):
        super().__init__(Configuration())
        self.versions, self.calls = itertools.count(2), []
        self.stored = {key: {"metadata": {}} for key in [("ServiceAccount", "default"), *existing_keys]}
        self.owner = self._store((KIND, "chat"), OWNER | {"kind": KIND, "spec": {}})
        self._reconciler = Reconciler(self, None, SETTINGS, self.owner)

    def reconcile(self, **spec):
        self.calls.clear()
        return asyncio.run(self._reconciler.reconcile(self.owner, build_spec(spec), "2030-01-01T00:00:00Z"))

    async def _send_request(self, method, path, body=None, *_, **__):
        plural, name, *subresource = path.partition("/namespaces/team/")[2].split("/")
        key = KINDS[plural], name
        self.calls.append((method, *key))
        old = self.stored.get(key)
        if method != "PATCH":
            if not old:
                raise ApiError(404, "not found")
            return self.stored.pop(key) if method == "DELETE" else old
        version = body["metadata"].get("resourceVersion")
        if old and version and version != old["metadata"].get("resourceVersion"):
            raise ApiError(409, "the object has been modified")
        if subresource:
            body = old | {"spec": old["spec"] | body["spec"]}
        elif key[0] == "Deployment":
            body = body | {"spec": {"replicas": old["spec"]["replicas"] if old else 1} | body["spec"]}
        return self._store(key, body)

    def _store(self, key, body):
        metadata = {"uid": "1", "generation": 1, "resourceVersion": str(next(self.versions))}
        self.stored[key] = body | {"metadata": body["metadata"] | metadata}
        return self.stored[key]
