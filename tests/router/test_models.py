"""Real servers with different models behind one router."""

import openai
import pytest

from tests.support.clients import run_in_background, send_request, wait_for_metric
from tests.support.servers import wait_until


def test_request_goes_only_to_a_backend_that_serves_its_model(servers, start_router, start_proxy):
    first, second = start_proxy(servers.base), start_proxy(servers.second_model)
    router = start_router([first, second])
    models = ["tiny", "second", "alias"] * 20
    responses = [run_in_background(send_request, router, model=model) for model in models]
    assert [response.result(60).model for response in responses] == ["tiny", "second", "second"] * 20
    for model, expected in ("tiny", 20), ("second", 40):
        assert router.get_metric("pagetide_router_requests_total", model_name=model) == expected
        assert router.get_metric("pagetide_router_queue_time_seconds_count", model_name=model) == expected
        assert router.http.post("/tokenize", json={"model": model, "prompt": "Hello"}).is_success

    expected_cards = [
        card for server in (servers.base, servers.second_model) for card in server.client.models.list()
    ]
    assert sorted(router.client.models.list(), key=str) == sorted(expected_cards, key=str)
    with pytest.raises(openai.NotFoundError) as unknown:
        send_request(router, model="typo")
    unnamed = router.http.post("/v1/completions", json={"prompt": "Hello"})
    assert unnamed.status_code == 400 and unnamed.json()["error"]["param"] == "model"
    for message in unknown.value.body["message"], unnamed.json()["error"]["message"]:
        assert all(repr(model) in message for model in models)

    # A model whose backend is down has its own queue.
    first.is_up = False
    wait_for_metric(router, "pagetide_router_backends", 0, model_name="tiny")
    queued = run_in_background(send_request, router)
    wait_for_metric(router, "vllm:num_requests_waiting", 1, model_name="tiny")
    assert send_request(router, model="second").model == "second" and not queued.done()
    first.is_up = True
    assert queued.result(30).model == "tiny"


def test_prefill_backend_is_matched_by_model(servers, start_router, start_proxy):
    """`second_model` and `tuned` have the same fingerprint, so only the name tells them apart."""
    prefill = start_proxy(servers.second_model)
    router = start_router([servers.tuned, servers.second_model], "--prefill-backend", prefill.url)
    wait_until(lambda: f"{prefill.url} is connected" in router.log, "the prefill backend")
    # It is not a real prefill server, so it rejects the request and the decode server computes the prompt.
    for model, expected_num_requests in ("tiny", 0), ("alias", 1):
        assert send_request(router, model=model, prompt=f"{model} " * 400).usage.completion_tokens == 4
        assert prefill.num_requests == expected_num_requests
    for model in "tiny", "second":
        assert router.get_metric("pagetide_router_prefill_requests_total", model_name=model) == 1
