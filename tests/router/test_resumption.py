"""Failover: no output is lost, repeated or changed when a backend fails or shuts down."""

import signal

import msgspec
import openai
import pytest

from pagetide.protocol import router as protocol
from tests.support.clients import (
    collect_stream,
    count_sequences,
    run_in_background,
    send_request,
    start_endless_stream,
    wait_for_metric,
)
from tests.support.servers import wait_until
from tests.support.tagged_model import TAGS

BACKEND_FAILURES = "pagetide_router_losses_total"


def build_bodies(length):
    """Each generates about `length` tokens or more, and has some state that resumption must restore."""
    digits = {
        "type": "array",
        "items": {"enum": [*range(10)]},
        "minItems": length // 2,
        "maxItems": length // 2,
    }
    schema = {"type": "object", "properties": {"digits": digits}, "required": ["digits"]}
    schema["additionalProperties"] = False
    tools = [{"type": "function", "function": {"name": "dial", "parameters": schema}}]
    fixed_length, until_stop = {"max_tokens": length, "seed": 1}, {"max_tokens": 8 * length, "seed": 2}
    two_letters = {"81": 100, "82": 100}  # "a" and "b"
    half_characters = {str(token): 100 for token in (140, 141, 180, 181)}
    return {
        "greedy": fixed_length | {"temperature": 0, "repetition_penalty": 1.3},
        "sampled": fixed_length | {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "n": 3},
        "penalties": fixed_length
        | {"logit_bias": two_letters, "frequency_penalty": 1, "presence_penalty": 1},
        "min_tokens": until_stop | {"min_tokens": length, "logit_bias": {"2": 100}},
        "stop strings": until_stop
        | {
            "logit_bias": two_letters,
            "min_tokens": length // 2,
            "stop": "abba",
            "frequency_penalty": 0.5,
            "n": 3,
        },
        "split characters": fixed_length | {"logit_bias": half_characters},
        "schema": until_stop
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        "tool calls": fixed_length | {"max_tokens": 4 * length, "tools": tools, "tool_choice": "required"},
        "thinking": fixed_length
        | {"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": {str(TAGS["</think>"]): 8}},
        "stop string in reasoning": fixed_length
        | {
            "chat_template_kwargs": {"enable_thinking": True},
            "logit_bias": two_letters,
            "stop": "a",
        },
        "chat logprobs": fixed_length | {"logprobs": True, "top_logprobs": 2},
        "echo": fixed_length
        | {"prompt": ["One two", "Three"], "echo": True, "logprobs": 1, "return_token_ids": True},
    }


def assert_outputs_equal(result, expected):
    (choices, usage), (expected_choices, expected_usage) = result, expected
    for output in expected_choices.values():
        output["logprobs"] = pytest.approx(output["logprobs"], abs=1e-3)
    assert choices == expected_choices and usage == expected_usage


def collect_streams(target, bodies):
    futures = {
        name: run_in_background(lambda body: collect_stream(send_request(target, stream=True, **body)), body)
        for name, body in bodies.items()
    }
    return {name: future.result(60) for name, future in futures.items()}


def test_stream_interrupted_every_few_tokens_is_unchanged(servers, start_router, start_proxy):
    bodies = build_bodies(24)
    router = start_router([start_proxy(servers.base, max_frames=2)], "--max-retries", "1000")
    results = {
        name: collect_stream(send_request(router, stream=True, **body)) for name, body in bodies.items()
    }
    assert router.get_metric(BACKEND_FAILURES) > 3 * len(bodies)
    for name, body in bodies.items():
        assert_outputs_equal(results[name], collect_stream(send_request(servers.base, stream=True, **body)))

    def get_first_choice(name):
        return results[name][0][0]

    assert get_first_choice("tool calls")["calls"][0] == (0, "dial")
    assert get_first_choice("schema")["role_and_reasons"][-1] == "stop"
    assert get_first_choice("stop strings")["role_and_reasons"][-1] == "abba"
    assert get_first_choice("thinking")["reasoning"]
    assert "a" in get_first_choice("stop string in reasoning")["reasoning"]
    assert any("\x7f" < character != "\ufffd" for character in get_first_choice("split characters")["text"])


def test_sigkill_during_a_stream_changes_no_text(servers, start_router, start_proxy):
    bodies, server = build_bodies(200), servers.killed
    standby = start_proxy(servers.base, is_up=False)
    router = start_router([server, standby])
    expected = collect_streams(server, bodies)
    non_streaming_body = {"max_tokens": 1500, "seed": 3, "ignore_eos": True}
    expected_response = send_request(server, **non_streaming_body)

    # All are queued before the engine takes a step, so that none finishes before the last has started.
    engine = server.engine_process
    engine.suspend()
    streams = {
        name: run_in_background(send_request, router, stream=True, **body) for name, body in bodies.items()
    }
    response = run_in_background(send_request, router, **non_streaming_body)
    wait_for_metric(router, "pagetide_router_requests_in_flight", len(bodies) + 1)
    wait_until(lambda: count_sequences(server) == len(bodies) + 6, "every choice to arrive")
    engine.resume()
    streams = {name: future.result(30) for name, future in streams.items()}
    server.process.kill()
    standby.is_up = True

    for name, stream in streams.items():
        assert_outputs_equal(collect_stream(stream), expected[name])
    assert response.result(30).choices == expected_response.choices
    assert router.get_metric(BACKEND_FAILURES) > len(bodies) // 2


@pytest.mark.parametrize("role", ["crashed", "evicted"])
def test_stream_resumes_after_an_engine_crash_or_a_shutdown_timeout(servers, start_router, start_proxy, role):
    server, standby = getattr(servers, role), start_proxy(servers.base, is_up=False)
    router, body = start_router([server, standby]), {"max_tokens": 1500, "seed": 4, "ignore_eos": True}
    stream = send_request(router, stream=True, **body)
    server.engine_process.send_signal(signal.SIGKILL if role == "crashed" else signal.SIGSTOP)
    if role == "evicted":
        server.process.terminate()
    standby.is_up = True
    choices, usage = collect_stream(stream)
    assert "".join(choices[0]["text"]) == send_request(servers.base, **body).choices[0].message.content
    assert usage["completion_tokens"] == 1500 and standby.num_requests == 1
    assert router.get_metric(BACKEND_FAILURES) == (role == "crashed")


@pytest.mark.parametrize("seed", [None, -1])
def test_resumed_request_without_a_seed_keeps_its_generated_seed(servers, seed):
    def post_routed_request(resume_log):
        body = msgspec.json.encode(
            {
                "prompt": ["a", "a"],
                "seed": seed,
                "stream": True,
                "max_tokens": 200,
                "ignore_eos": True,
                "return_token_ids": True,
            }
        )
        response = servers.base.http.post(
            "/routed/v1/completions",
            content=msgspec.msgpack.encode(protocol.RoutedRequest(body, resume_log=bytes(resume_log))),
            headers={"Content-Type": protocol.MEDIA_TYPE},
        )
        return list(protocol.FrameDecoder().feed(response.content))

    def get_token_ids(frames):
        events = b"".join(frame.payload for frame in frames).split(b"data: ")[1:-1]
        parts = [part for event in events for part in msgspec.json.decode(event)["choices"]]
        return [
            [token_id for part in parts if part["index"] == index for token_id in part["token_ids"]]
            for index in (0, 1)
        ]

    frames = post_routed_request(b"")
    first, second = get_token_ids(frames)
    assert first != second
    assert get_token_ids(frames[:1] + post_routed_request(frames[0].metadata)) == [first, second]


def test_backend_timeout_counts_as_a_failure(servers, start_router, start_proxy):
    stalling, standby = start_proxy(servers.base), start_proxy(servers.base, is_up=False)
    router = start_router([stalling, standby], "--backend-timeout", "1")
    stream = send_request(router, stream=True, max_tokens=1000, ignore_eos=True)
    stalling.is_stalled = standby.is_up = True
    assert collect_stream(stream)[1]["completion_tokens"] == 1000 and router.get_metric(BACKEND_FAILURES) == 1


def test_stream_is_not_resumed_on_different_weights(servers, start_router, start_proxy):
    """The checkpoints differ in one parameter."""
    old, new = start_proxy(servers.base), start_proxy(servers.tuned, is_up=False)
    stream = start_endless_stream(start_router([old, new]))
    old.is_up, new.is_up = False, True
    with pytest.raises(openai.APIError, match="different weights"):
        collect_stream(stream)
    assert new.num_requests == 0


def test_draining_server_finishes_its_streams_and_gets_no_new_requests(servers, start_router, start_proxy):
    old, new = servers.replaced, start_proxy(servers.base, is_up=False)
    router = start_router([old, new])
    stream = send_request(router, stream=True, max_tokens=1000, ignore_eos=True)
    (engine := old.engine_process).suspend()
    old.process.terminate()
    wait_for_metric(router, "pagetide_router_backends", 0)
    new.is_up = True
    assert send_request(router).usage.completion_tokens == 4
    engine.resume()
    assert collect_stream(stream)[1]["completion_tokens"] == 1000
    assert new.num_requests == 1 and old.process.wait(10) == 0 and "Traceback" not in old.log


@pytest.mark.parametrize("num_backends, num_killed", [(3, 2), (6, 3)])
def test_request_that_crashes_backends_is_not_retried_indefinitely(
    servers, start_router, start_proxy, num_backends, num_killed
):
    backends = [start_proxy(servers.tuned, crash_trigger=b"poison") for _ in range(num_backends)]
    router = start_router(backends)
    with pytest.raises(openai.InternalServerError, match=f"after {num_killed} backend failures"):
        router.client.with_options(max_retries=2).completions.create(model="tiny", prompt="poison")
    assert sum(not backend.is_up for backend in backends) == num_killed
    assert send_request(router).usage.completion_tokens == 4


@pytest.mark.parametrize(
    "entry, status",
    [
        (b"[0,[5]]", 200),
        (b"[0,[49152]]", 400),
        (b"[0,[-1]]", 400),
        (b"[1,[5]]", 400),
        (b"[0,[5,5,5,5]]", 400),
        (b"[0,[5],0,true]", 400),
        (b"[0,", 400),
    ],
)
def test_server_validates_the_resume_log(servers, entry, status):
    with servers.base.http.stream("GET", protocol.REPORTS_PATH) as reports:
        payload = next(protocol.FrameDecoder().feed(next(reports.iter_bytes()))).payload
    fingerprint = msgspec.msgpack.decode(payload, type=protocol.LoadReport).load.fingerprint
    resume_log = msgspec.json.encode({"fingerprint": fingerprint, "created": 0, "seed": 0}) + b"\n" + entry
    routed_request = msgspec.msgpack.encode(
        protocol.RoutedRequest(b'{"prompt": "a", "max_tokens": 4}', resume_log=resume_log)
    )
    for server, expected in (servers.base, status), (servers.tuned, 409):
        response = server.http.post(
            "/routed/v1/completions", content=routed_request, headers={"Content-Type": protocol.MEDIA_TYPE}
        )
        assert response.status_code == expected
