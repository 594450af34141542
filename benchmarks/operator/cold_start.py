"""Times `kubectl apply` to the first token through a router, with the image and weights on the node."""

import contextlib
import os
import time
from pathlib import Path

import httpx

from tests.cluster.hub_mirror import serve_hub_mirror
from tests.cluster.kubectl import create_restricted_namespace, load_example, wait_until


def measure_cold_starts(num_starts):
    namespace = create_restricted_namespace("first-token")
    namespace.create_models_claim()
    namespace.create_cache_claim()
    namespace.kubectl("create", "secret", "generic", "hub", "--from-literal=token=hf_right")
    on_volume, on_hub = load_example("volume"), load_example("cpu")
    model = on_hub["spec"]["model"]
    with serve_hub_mirror(
        model["name"], Path(os.environ["PAGETIDE_TEST_MODELS"], "smollm2"), "hf_right"
    ) as hub:
        model |= {"endpoint": hub.url, "tokenSecretRef": {"name": "hub"}}
        on_hub["spec"]["cache"] = {"claimName": "cache"}
        return {
            f"first_token_{source}_s": [_time_cold_start(namespace, service) for _ in range(count)]
            for source, service, count in [
                ("from_a_volume", on_volume, num_starts),
                ("filling_the_cache", on_hub, min(1, num_starts)),
                ("from_the_cache", on_hub, num_starts),
            ]
        }


def _time_cold_start(namespace, service):
    name = service["metadata"]["name"]
    start = time.monotonic()
    namespace.apply(service)
    address = wait_until(lambda: namespace.get("service", name))["spec"]["clusterIP"]
    with httpx.Client(base_url=f"http://{address}:8000", timeout=httpx.Timeout(120, connect=0.2)) as client:
        while not _try_generate_token(client):  # Fails until a router is up, which then queues it.
            assert time.monotonic() < start + 120, namespace.describe()
            time.sleep(0.1)
    seconds = round(time.monotonic() - start, 1)
    namespace.kubectl("delete", "llmservice", name)
    wait_until(lambda: not namespace.list("pods"))
    return seconds


def _try_generate_token(client):
    with contextlib.suppress(httpx.TransportError):
        response = client.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 1})
        return response.raise_for_status().json()["usage"]["completion_tokens"] == 1
    return False
