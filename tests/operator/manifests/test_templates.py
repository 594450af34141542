import argparse
import json
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pytest
import yaml

from pagetide.api import command
from pagetide.config import options
from pagetide.config.engine import EngineConfig
from pagetide.config.server import ServerConfig
from pagetide.sockets import ALL_INTERFACES
from pagetide_operator.api.v1alpha1.engine import Engine
from pagetide_operator.api.v1alpha1.spec import Cache
from pagetide_operator.manifests import router, server, storage
from tests.support.llmservices import (
    OWNER,
    SETTINGS,
    build_router_pod_spec,
    build_spec,
    get_router_config,
)

pytestmark = pytest.mark.unit
STORED = list(yaml.safe_load_all((Path(__file__).parents[1] / "stored.yaml").read_text()))


def build_template(behind_router=True, owner=OWNER, settings=SETTINGS, **spec):
    return server.with_behind_router(
        server.build_template(owner, build_spec(spec), settings, {}), behind_router
    )


def build_pod_spec(**spec):
    return build_template(**spec)["spec"]


def build_container(**spec):
    return build_pod_spec(**spec)["containers"][0]


def get_serve_options(**spec):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    command.add_arguments(parser)
    subcommand, *arguments = build_container(**spec)["args"]
    values = vars(parser.parse_args(arguments))
    assert (subcommand, values["model_name"]) == ("serve", "org/model")
    return vars(options.build_config(EngineConfig, values | {"model": ""})) | vars(
        options.build_config(ServerConfig, values)
    )


def test_server_parses_every_engine_field():
    fields = {
        "dtype": "float32",
        "max_model_len": 512,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 64,
        "kv_cache_memory_bytes": 2**33,
        "gpu_memory_utilization": 0.5,
        "enable_prefix_caching": False,
        "shutdown_timeout": 20,
        "quantization": "fp8",
        "kv_cache_dtype": "fp8",
    }
    assert {*fields, "tensor_parallel_size", "speculative", "extra_args"} == set(Engine.model_fields)
    parsed = get_serve_options(
        model={"name": "org/model", "revision": "v2"}, engine=Engine(**fields).to_object()
    )
    expected = fields | {"revision": "v2", "device": "cuda", "served_model_name": ("org/model",)}
    assert {name: parsed[name] for name in expected} == expected
    assert parsed["behind_router"]


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 3, "prompt_lookup_max": 6},
        {"method": "draft_model", "model": "org/draft", "revision": "v1"},
    ],
)
def test_server_parses_speculative_config(fields):
    assert (
        fields.items()
        <= vars(get_serve_options(engine={"speculative": fields})["speculative_config"]).items()
    )


def test_engine_field_overrides_extra_args():
    parsed = get_serve_options(engine={"maxNumSeqs": 3, "extraArgs": ["--max-batch-size=9", "--seed=7"]})
    assert (parsed["max_num_seqs"], parsed["seed"]) == (3, 7)


@pytest.mark.parametrize("stored", STORED)
def test_stored_spec_builds_equivalent_container(stored):
    old, new = stored["container"], build_container(behind_router=False, **stored["spec"])
    expected_args = ["--host=" if each == "--host=0.0.0.0" else each for each in old["args"]]  # Adds IPv6.
    assert (new["image"], new["args"]) == (old["image"], expected_args)
    assert all(item in new[part] for part in ("env", "volumeMounts") for item in old[part])
    limits, requests = (old["resources"].get(part, {}) for part in ("limits", "requests"))
    assert new["resources"].get("limits", {}) == limits
    for name, amount in (limits | requests).items():  # The request defaults to the limit.
        assert (limits | new["resources"].get("requests", {}))[name] == amount


def test_gpus_select_image_and_resources():
    gpu, cpu = build_container(), build_container(gpus=0)
    assert (gpu["image"], gpu["resources"]["limits"]) == ("cuda-image", {"nvidia.com/gpu": 1})
    assert (cpu["image"], "limits" in cpu["resources"]) == ("cpu-image", False)
    assert [toleration["key"] for toleration in build_pod_spec()["tolerations"]] == ["nvidia.com/gpu"]
    assert "tolerations" not in build_pod_spec(gpus=0)


@pytest.mark.parametrize("spec", [{"gpus": 4}, {"gpus": 0, "engine": {"tensorParallelSize": 4}}])
def test_tensor_parallelism_sets_flag_and_shared_memory(spec):
    assert get_serve_options(**spec)["tensor_parallel_size"] == 4
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "4Gi"}} in build_pod_spec(**spec)[
        "volumes"
    ]
    assert {"name": "shm", "mountPath": "/dev/shm"} in build_container(**spec, cache={})["volumeMounts"]


@pytest.mark.parametrize(
    ("name", "spec", "memory", "disk"),
    [
        ("Qwen/Qwen3-8B", {}, "6Gi", "19Gi"),
        ("Qwen/Qwen2.5-14B-Instruct-1M", {}, "6Gi", "33Gi"),
        ("Qwen/Qwen3-0.6B", {"gpus": 0}, "5Gi", "3Gi"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"gpus": 0}, "4Gi", "2Gi"),
        ("meta-llama/Llama-3.3-70B-Instruct", {"gpus": 4}, "24Gi", "158Gi"),
        ("Qwen/Qwen3-0.6B", {"gpus": 0, "engine": {"tensorParallelSize": 2}}, "6Gi", "3Gi"),
        ("lab-70b/model-4bit", {}, "6Gi", "19Gi"),
        ("Qwen/Qwen3-8B", {"cache": {}}, "6Gi", "1Gi"),
    ],
)
def test_resource_requests_are_estimated_from_model_name(name, spec, memory, disk):
    requests = build_container(model={"name": name}, **spec)["resources"]["requests"]
    assert requests == {"memory": memory, "ephemeral-storage": disk}


def test_servers_and_routers_listen_on_both_ip_families():
    (pinning,) = (each["value"] for each in build_container()["env"] if each["name"] == "PAGETIDE_PINNING")
    assert {get_serve_options()["host"], get_router_config().host, json.loads(pinning)["host"]} == {
        ALL_INTERFACES
    }


@pytest.mark.parametrize("spec", [{}, {"cache": {}}, {"cache": {"claimName": "shared"}, "gpus": 2}])
def test_no_nested_mount_has_a_parent_that_the_runtime_creates_as_root(spec):
    paths = {PurePosixPath(mount["mountPath"]) for mount in build_container(**spec)["volumeMounts"]}
    assert PurePosixPath("/cache") in paths
    assert {path.parent for path in paths if paths.intersection(path.parents)} <= paths


def test_cache_claim_layout_is_stable():
    mounts = build_container(cache={})["volumeMounts"]
    assert {mount["mountPath"]: mount["subPath"] for mount in mounts if mount["name"] == "cache"} == {
        "/cache": "services/1/4f53cda18c2baa0c",
        "/cache/huggingface/hub": "hub",
    }


def test_services_share_weights_but_not_compiled_code():
    def get_sub_paths(**spec):
        mounts = build_container(cache={"claimName": "shared"}, **spec)["volumeMounts"]
        return [mount["subPath"] for mount in mounts if mount["name"] == "cache"]

    other = {"metadata": OWNER["metadata"] | {"uid": "2"}}
    code, weights = zip(
        get_sub_paths(),
        get_sub_paths(owner=other),
        get_sub_paths(apiKeySecretRef={"name": "key"}),
        strict=True,
    )
    assert (len(set(code)), len(set(weights))) == (3, 1)
    assert get_sub_paths(engine={"maxNumSeqs": 1}) == get_sub_paths()


def test_spec_cache_overrides_default_cache():
    default = Cache(storage_class_name="nfs")
    settings = replace(SETTINGS, default_cache=default)
    assert storage.list_claim_names(build_template(settings=settings)) == ["chat-cache"]
    assert storage.list_claim_names(build_template(settings=settings, cache={"claimName": "mine"})) == [
        "mine"
    ]

    built = storage.build_claim(OWNER, build_spec({}), default, None)
    assert (built["spec"]["storageClassName"], built["spec"]["accessModes"]) == ("nfs", ["ReadWriteMany"])
    assert (
        storage.build_claim(
            OWNER, build_spec({"model": {"name": "1b"}}), Cache(storage_class_name="new"), built
        )
        == built
    )
    grown = build_spec({"cache": {"size": "1Ti"}})
    assert storage.build_claim(OWNER, grown, grown.cache, built)["spec"]["resources"]["requests"] == {
        "storage": "1Ti"
    }


def test_only_mutable_revisions_are_pinned():
    def list_pinned_models(**spec):
        values = {each["name"]: each.get("value") for each in build_container(**spec)["env"]}
        return json.loads(values.get("PAGETIDE_PINNING", "{}")).get("models", [])

    draft = {"speculative": {"method": "draft_model", "model": "org/draft", "revision": "v1"}}
    assert list_pinned_models(engine=draft) == ["org/model@main", "org/draft@v1"]
    assert list_pinned_models(model={"name": "m", "revision": "a" * 40}) == []
    assert list_pinned_models(model={"name": "m", "volume": {"claimName": "c"}}, engine=draft) == [
        "org/draft@v1"
    ]


def test_network_policy_allows_routers_and_peers():
    peer = {"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}
    policy = server.build_network_policy(OWNER, [peer])["spec"]
    own, other = policy["ingress"][0]["from"]
    routers = router.build_template(OWNER, build_spec({}), SETTINGS, {})["metadata"]["labels"].items()
    assert policy["podSelector"]["matchLabels"].items() <= build_template()["metadata"]["labels"].items()
    assert "router" not in policy["podSelector"]["matchExpressions"][0]["values"]
    assert (own["podSelector"]["matchLabels"].items() <= routers, other) == (True, peer)


def test_variable_references_are_escaped():
    container = build_container(
        model={"name": "m", "revision": "$(HF_TOKEN)"}, env=[{"name": "A", "value": "$(B)$$"}]
    )
    assert "--revision=$$(HF_TOKEN)" in container["args"]
    assert {"name": "A", "value": "$$(B)$$$$"} in container["env"]


def test_grace_period_exceeds_drain_time():
    spec = {"engine": {"shutdownTimeout": 900}, "router": {"queueTimeout": 50}}
    assert (get_router_config(**spec).queue_timeout, get_router_config(**spec).shutdown_timeout) == (50, 950)
    for draining, seconds in ((build_pod_spec(**spec), 900), (build_router_pod_spec(**spec), 950)):
        pre_stop_seconds = draining["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert draining["terminationGracePeriodSeconds"] > pre_stop_seconds + seconds


def test_autoscaling_settings_restart_no_pod():
    spec = {"autoscaling": {"minReplicas": 0, "targetQueueDepth": 9}, "router": {"replicas": 3}}
    assert (build_pod_spec(**spec), build_router_pod_spec(**spec)) == (
        build_pod_spec(),
        build_router_pod_spec(),
    )


def test_discovery_service_selects_only_servers_behind_router():
    service = router.build_dependencies(OWNER)[0]
    assert (get_router_config().service, get_router_config().namespace) == (
        service["metadata"]["name"],
        "team",
    )
    for behind_router in (True, False):
        selected = (
            service["spec"]["selector"].items() <= build_template(behind_router)["metadata"]["labels"].items()
        )
        assert (
            selected
            == ("--behind-router" in build_container(behind_router=behind_router)["args"])
            == behind_router
        )


def test_routers_get_only_api_key_variables():
    spec = {
        "model": {"name": "m", "tokenSecretRef": {"name": "hub"}},
        "apiKeySecretRef": {"name": "key"},
        "env": [{"name": "VLLM_API_KEY", "value": "old"}, {"name": "HF_ENDPOINT", "value": "mirror"}],
    }
    keys = [
        {"name": "VLLM_API_KEY", "value": "old"},
        {"name": "PAGETIDE_API_KEY", "valueFrom": {"secretKeyRef": {"name": "key", "key": "token"}}},
    ]
    assert build_router_pod_spec(**spec)["containers"][0]["env"] == keys
    assert all(key in build_container(**spec)["env"] for key in keys)
