"""An LLMService with a prefill pool, whose KV blocks cross the pod network."""

import itertools
import re

import httpx
import pytest

from tests.cluster.clients import build_offline_service, create_client
from tests.cluster.kubectl import get_names, get_pod_url, kill_pod, load_example, wait_until

FILLER = "The tide comes in and the tide goes out. " * 12


@pytest.mark.networking
def test_long_prompts_use_prefill_pool_and_survive_its_failure(namespace, claim):
    pool = load_example("disaggregated")["spec"]["prefill"] | {"minPromptTokens": 100}
    namespace.apply(build_offline_service(prefill=pool, router={"replicas": 1}))

    def send_long_prompt():
        messages = [
            {"role": "user", "content": f"Note {next(numbers)}. {FILLER}\n\nWhat is the capital of France?"}
        ]
        response = client.chat.completions.create(
            model="smollm2", messages=messages, temperature=0, max_tokens=12
        )
        assert "Paris" in response.choices[0].message.content

    def count_transfers():
        (pod,) = namespace.list_pods("server")
        page = httpx.get(f"{get_pod_url(pod)}/metrics").text
        return float(re.search(r'pagetide_kv_transfers_total{.*outcome="pulled".*} (.*)', page)[1])

    numbers = itertools.count()
    with create_client(namespace, "offline") as client:
        wait_until(lambda: send_long_prompt() or count_transfers())
        assert namespace.get_status("offline")["readyPrefillReplicas"] == 1
        kill_pod(*namespace.list_pods("prefill"))
        send_long_prompt()

    namespace.patch("llmservice", "offline", {"spec": {"prefill": None}})
    wait_until(lambda: "offline-prefill" not in get_names(namespace.list("deployments")))
