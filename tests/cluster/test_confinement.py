"""What the chart's roles and admission policies keep the operator from doing."""

import json

import pytest

from tests.cluster.kubectl import OPERATOR_NAMESPACE, CommandError, wait_until

AS_OPERATOR = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:pagetide-operator"
DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


def test_operator_can_patch_only_two_annotations_of_own_pods(namespace):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    wait_until(lambda: namespace.get("serviceaccount", "default"))
    never_scheduled = '--overrides={"spec": {"schedulerName": "none"}}'
    for name, labels in ("owned", "pagetide.io/service=chat"), ("unowned", "app=unowned"):
        namespace.kubectl("run", name, "--image=any", f"--labels={labels}", never_scheduled)

    def patch_pod(pod, **changes):
        namespace.kubectl("patch", "pod", pod, "--patch", json.dumps(changes), AS_OPERATOR)

    for cost in "3", "5", None:
        patch_pod("owned", metadata={"annotations": {DELETION_COST: cost, "pagetide.io/commits": cost}})
    with pytest.raises(CommandError, match="only the pods of an LLMService"):
        patch_pod("unowned", metadata={"annotations": {DELETION_COST: "1"}})
    for changes in [
        {"spec": {"containers": [{"name": "owned", "image": "other"}]}},
        {"metadata": {"annotations": {"other": "1"}}},
        {"metadata": {"labels": {"other": "1"}}},
        {"metadata": {"finalizers": ["example.com/hold"]}},
    ]:
        with pytest.raises(CommandError, match="only a pod's deletion cost"):
            patch_pod("owned", **changes)


def test_operator_cannot_read_secrets_escalate_or_modify_unowned_objects(namespace):
    namespace.kubectl("get", "llmservices", AS_OPERATOR)
    namespace.kubectl("create", "deployment", "unowned", "--image=any", "--replicas=0")
    namespace.kubectl("create", "service", "clusterip", "unowned", "--tcp=80")
    namespace.kubectl("create", "configmap", "unowned")
    for action, expected_message in [
        ("get secrets", "Forbidden"),
        ("delete pod x", "Forbidden"),
        ("create rolebinding x --clusterrole=admin --user=x", "not currently held"),
        ("scale deployment unowned --replicas=1", "may scale only what an LLMService owns"),
        ("label service unowned a=b", "may change only what an LLMService owns"),
        ("delete service unowned", "may change only what an LLMService owns"),
        ("delete configmap unowned", "may change only what an LLMService owns"),
    ]:
        with pytest.raises(CommandError, match=expected_message):
            namespace.kubectl(*action.split(), AS_OPERATOR)
