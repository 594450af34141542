"""An LLMService does not let its author escalate privileges."""

from pagetide_operator.codegen.secret_policy import MAX_LISTED_SECRETS
from tests.cluster.chart import grant_permission
from tests.cluster.kubectl import CommandError, build_llmservice, run_command, wait_until

OWN = [f"own-{number}" for number in range(MAX_LISTED_SECRETS + 1)]
UNREADABLE = "spec.env or spec.imagePullSecrets names a Secret that you may not read"


def build_env(*secrets):
    return [
        {"name": f"V{index}", "valueFrom": {"secretKeyRef": {"name": name}}}
        for index, name in enumerate(secrets)
    ]


FORBIDDEN = [
    ({"apiKeySecretRef": {"name": "forbidden"}}, "apiKeySecretRef names a Secret"),
    (
        {"model": {"name": "org/model", "tokenSecretRef": {"name": "forbidden"}}},
        "tokenSecretRef names a Secret",
    ),
    ({"env": build_env("forbidden")}, UNREADABLE),
    ({"env": build_env(*OWN[:-2], "forbidden")}, UNREADABLE),
    ({"env": build_env(*OWN[:-1], "forbidden")}, f"over {MAX_LISTED_SECRETS} Secrets"),
    ({"imagePullSecrets": [{"name": OWN[0]}, {"name": "forbidden"}]}, UNREADABLE),
    (
        {"annotations": {"vault.hashicorp.com/agent-inject": "true"}},
        "agent-inject requires permission to create pods",
    ),
    ({"labels": {"azure.workload.identity/use": "true"}}, "use requires permission to create pods"),
    ({"labels": {"add-secret": "true"}}, "add-secret requires permission to create pods"),
    (
        {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]},
        "DEVICES requires permission to create pods",
    ),
    ({"cache": {"claimName": "forbidden"}}, "spec.cache.claimName requires permission"),
    ({"model": {"name": "m", "volume": {"claimName": "forbidden"}}}, "volume.claimName requires permission"),
    ({"service": {"type": "NodePort"}}, "permission to create Services"),
    ({"service": {"annotations": {"a": "b"}}}, "permission to create Services"),
]


def try_apply(namespace, user, **spec):
    try:
        return namespace.apply(build_llmservice(**spec), f"--as={user}", "--dry-run=server")
    except CommandError as error:
        return str(error)


def test_each_indirect_access_requires_its_permission(namespace):
    grant_permission(namespace, "author", "llmservices", ["get", "create", "patch"])
    grant_permission(namespace, "author", "secrets", ["get"], resourceNames=OWN)
    grant_permission(namespace, "author", "persistentvolumeclaims", ["use"], resourceNames=OWN)
    namespace.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor")
    allowed_spec = {
        "env": build_env(*OWN[:-1] * 8),
        "model": {"name": "org/model", "tokenSecretRef": {"name": OWN[0]}},
        "cache": {"claimName": OWN[1]},
        "apiKeySecretRef": {"name": OWN[1]},
        "labels": {"app.kubernetes.io/part-of": "shop"},
        "annotations": {"prometheus.io/scrape": "true"},
    }
    wait_until(lambda: "created" in try_apply(namespace, "author", **allowed_spec))
    own_volume = {"name": "org/model", "volume": {"claimName": OWN[0]}}
    assert "created" in try_apply(namespace, "author", **allowed_spec | {"model": own_volume})
    wait_until(lambda: "created" in try_apply(namespace, "editor"))
    for spec, expected_message in FORBIDDEN:
        assert expected_message in try_apply(namespace, "author", **spec)
        assert "created" in try_apply(namespace, "editor", **spec)

    # Nor may they put their own image beside a Secret that someone else named.
    stored = {
        "env": build_env("forbidden"),
        "autoscaling": {"enabled": False},
        "replicas": 0,
        "router": {"enabled": False},
    }
    namespace.apply(build_llmservice(**stored))
    assert UNREADABLE in try_apply(namespace, "author", **stored, image="localhost/other")
    namespace.kubectl("label", "llmservice/chat", "team=a", "--as=author")


def test_policies_have_no_type_warnings(operator):
    warnings = "--output=jsonpath={.items[*].status.typeChecking.expressionWarnings}"
    assert run_command("kubectl", "get", "validatingadmissionpolicies", warnings).strip() == ""
