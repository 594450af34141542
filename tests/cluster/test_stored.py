"""Objects that earlier versions stored are parsed without loss, and keep working."""

import json

import yaml

from pagetide_operator.api.v1alpha1.spec import Spec
from tests.cluster.clients import ask_capital, create_client
from tests.cluster.kubectl import ROOT, build_llmservice, get_names, stop_operator, wait_until


def test_stored_specs_are_valid_and_lose_nothing(namespace):
    for stored in yaml.safe_load_all((ROOT / "tests/operator/stored.yaml").read_text()):
        manifest = build_llmservice(**stored["spec"])
        accepted = json.loads(namespace.apply(manifest, "--dry-run=server", "--output=json"))
        assert Spec.model_validate(accepted["spec"]) == Spec.model_validate(stored["spec"])


def test_stored_service_keeps_pods_until_edited(namespace, claim):
    stored = (ROOT / "tests/cluster/stored-service.yaml").read_text()
    service, *deployments = yaml.safe_load_all(stored.replace("NAMESPACE", namespace.name))
    with stop_operator():
        namespace.apply(service)
        namespace.patch("llmservice", "old", {"status": service["status"]}, "--subresource=status")
        owner = {key: service[key] for key in ("apiVersion", "kind")}
        owner |= {"name": "old", "uid": namespace.get("llmservice", "old")["metadata"]["uid"]}
        for deployment in deployments:
            deployment["metadata"]["ownerReferences"] = [owner | {"controller": True}]
            namespace.apply(deployment, "--server-side", "--field-manager=pagetide")
        wait_until(lambda: len(namespace.list("replicasets")) == 2)
        templates = get_names(namespace.list("replicasets"))

    wait_until(lambda: namespace.get_status("old").get("rollout", {}).get("lastReady"))
    with create_client(namespace, "old") as client:
        assert "Paris" in ask_capital(client, "smollm2")
    assert get_names(namespace.list("replicasets")) == templates
    assert namespace.get_status("old")["lastScale"] == service["status"]["lastScale"]

    namespace.patch("llmservice", "old", {"spec": {"engine": {"maxNumSeqs": 7}}})
    wait_until(lambda: "--max-num-seqs=7" in json.dumps(namespace.list_pods("server")))
