"""Speculative decoding does not change the output, directly or through resumed streams."""

from copy import deepcopy

from tests.router.test_resumption import BACKEND_FAILURES, assert_outputs_equal, build_bodies
from tests.support.clients import collect_stream, send_request


def test_multi_token_steps_are_counted_truncated_and_resumed(servers, start_router, start_proxy):
    baseline, server = servers.base, servers.speculative
    repeats = {"max_tokens": 200, "logit_bias": {"81": 100}, "logprobs": True}
    bodies = build_bodies(40) | {"repeats": repeats, "stops within a draft": repeats | {"stop": "a" * 77}}
    expected = {
        name: collect_stream(send_request(baseline, stream=True, **body)) for name, body in bodies.items()
    }

    results = {
        name: collect_stream(send_request(server, stream=True, **body)) for name, body in bodies.items()
    }
    num_generated = sum(usage["completion_tokens"] for _, usage in results.values())
    num_accepted = server.get_metric("vllm:spec_decode_num_accepted_tokens_total")
    assert server.get_metric("vllm:generation_tokens_total") == num_generated
    assert 0 < num_accepted < server.get_metric("vllm:spec_decode_num_draft_tokens_total")

    router = start_router([start_proxy(server, max_frames=4)], "--max-retries", "1000")
    for name, body in bodies.items():
        assert_outputs_equal(
            collect_stream(send_request(router, stream=True, **body)), deepcopy(expected[name])
        )
        assert_outputs_equal(results[name], expected[name])
    assert router.get_metric(BACKEND_FAILURES) > len(bodies)
    assert server.get_metric("vllm:spec_decode_num_accepted_tokens_total") > num_accepted
