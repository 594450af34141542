import argparse

import pytest

from pagetide.api import command
from pagetide.config import options
from pagetide.config.engine import EngineConfig
from pagetide.config.kv_transfer import KVTransferConfig
from pagetide_operator.controllers.llmservice import revisions
from pagetide_operator.manifests import prefill, server
from tests.support.llmservices import (
    OWNER,
    SETTINGS,
    build_spec,
    get_router_config,
)

pytestmark = pytest.mark.unit


def build_templates(**spec):
    built = revisions.get_desired_revision(
        OWNER, build_spec({"prefill": {}} | spec), SETTINGS, None
    ).templates
    return built | {"server": server.with_behind_router(built["server"], True)}


def parse_configs(template):
    """Parse the arguments as the server does, after the kubelet has expanded the pod's IP."""
    container, parser = template["spec"]["containers"][0], argparse.ArgumentParser(allow_abbrev=False)
    (variable,) = (each["name"] for each in container["env"] if "fieldRef" in each.get("valueFrom", {}))
    command.add_arguments(parser)
    values = vars(
        parser.parse_args([each.replace(f"$({variable})", "10.0.0.7") for each in container["args"][1:]])
    )
    transfers, engine = (
        options.build_config(KVTransferConfig, values),
        options.build_config(EngineConfig, values | {"model": ""}),
    )
    transfers.check_compatibility(engine, behind_router=values.get("behind_router", False))
    return transfers, engine


def test_both_pools_get_quantization_and_kv_cache_dtype():
    templates = build_templates(engine={"quantization": "fp8", "kvCacheDtype": "fp8"})
    for role in "server", "prefill":
        _, engine = parse_configs(templates[role])
        assert (engine.quantization, engine.kv_cache_dtype) == ("fp8", "fp8")


def select_roles(selector, built):
    def is_selected(labels):
        expressions = selector.get("matchExpressions", [])
        return selector["matchLabels"].items() <= labels.items() and all(
            labels[each["key"]] in each["values"] for each in expressions
        )

    return {role for role, template in built.items() if is_selected(template["metadata"]["labels"])}


def test_prefill_pool_is_disabled_by_default():
    assert build_templates(prefill=None).keys() == {"server", "router"}
    assert get_router_config().prefill_service is None


@pytest.mark.parametrize(("role", "kv_role"), [("server", "decode"), ("prefill", "prefill")])
def test_each_pool_has_its_kv_role_and_only_decode_speculates(role, kv_role):
    transfers, engine = parse_configs(build_templates(engine={"speculative": {"method": "ngram"}})[role])
    assert transfers == KVTransferConfig(kv_role=kv_role, kv_peer=("chat-kv",), kv_host="10.0.0.7")
    assert bool(engine.speculative_config) == (role == "server")


def test_servers_have_no_kv_role_until_behind_router():
    transfers, _ = parse_configs(server.with_behind_router(build_templates()["server"], False))
    assert transfers.kv_role is None


def test_prefill_services_select_expected_pods():
    services = {
        each["metadata"]["name"]: each["spec"]
        for each in prefill.build_dependencies(OWNER)
        if each["kind"] == "Service"
    }
    router = get_router_config(prefill={"minPromptTokens": 99})
    assert router.min_prefill_tokens == 99
    for name, roles in (router.prefill_service, {"prefill"}), ("chat-kv", {"prefill", "server"}):
        assert select_roles({"matchLabels": services[name]["selector"]}, build_templates()) == roles


def test_network_policy_allows_transfer_ports_only_between_pools():
    policy, built = server.build_network_policy(OWNER, [{"namespaceSelector": {}}])["spec"], build_templates()
    ((admitted,),) = (rule["from"] for rule in policy["ingress"] if "ports" not in rule)
    assert (
        select_roles(policy["podSelector"], built)
        == select_roles(admitted["podSelector"], built)
        == {"server", "prefill"}
    )
    assert admitted["podSelector"]["matchLabels"]["pagetide.io/service"] == "chat"


def test_prefill_overrides_node_selector_and_resources():
    overrides = {"nodeSelector": {"gpu": "fast"}, "resources": {"requests": {"cpu": 4}}}
    built = build_templates(nodeSelector={"gpu": "large"}, prefill=overrides)
    assert [built[role]["spec"]["nodeSelector"]["gpu"] for role in ("server", "prefill")] == ["large", "fast"]
    assert built["prefill"]["spec"]["containers"][0]["resources"]["requests"]["cpu"] == 4


def test_prefill_scaling_fields_create_no_revision():
    first = revisions.get_desired_revision(OWNER, build_spec({"prefill": {}}), SETTINGS, None)
    assert (
        revisions.get_desired_revision(OWNER, build_spec({"prefill": {"maxReplicas": 2}}), SETTINGS, first)
        is first
    )
