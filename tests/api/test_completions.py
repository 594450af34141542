import json
from collections import defaultdict

import pytest

FRANCE_PROMPT = "The capital of France is"
COUNTING_PROMPT = "1, 2, 3, 4,"


def create_completion(server, prompt=FRANCE_PROMPT, *, extra_body=None, **fields):
    fields = {"model": "smol", "temperature": 0, "max_tokens": 6} | fields
    return server.client.completions.create(prompt=prompt, extra_body=extra_body, **fields)


def get_texts(response):
    return [choice.text for choice in response.choices]


def test_non_streaming_response_has_id_text_and_usage(server):
    response = create_completion(server, model="alias", extra_headers={"X-Request-Id": "abc"})
    assert (response.id, response.object, response.model) == ("cmpl-abc", "text_completion", "smol")
    assert response.choices[0].text.startswith(" Paris")
    assert response.choices[0].finish_reason == "length"
    assert (response.usage.prompt_tokens, response.usage.completion_tokens, response.usage.total_tokens) == (
        5,
        6,
        11,
    )


def test_model_is_optional_and_max_tokens_defaults_to_16(server):
    response = server.http.post(
        "/v1/completions", json={"prompt": COUNTING_PROMPT, "ignore_eos": True}
    ).json()
    assert response["usage"]["completion_tokens"] == 16


def test_stream_matches_non_streaming_response(server):
    fields = {
        "prompt": [FRANCE_PROMPT, COUNTING_PROMPT],
        "n": 2,
        "temperature": 1.5,
        "seed": 7,
        "extra_body": {"ignore_eos": True},
    }
    non_streaming = create_completion(server, **fields)
    *chunks, last = create_completion(server, **fields, stream=True, stream_options={"include_usage": True})
    streamed = defaultdict(list)
    for chunk in chunks:
        streamed[chunk.choices[0].index].append(chunk.choices[0])

    assert [choice.index for choice in non_streaming.choices] == [0, 1, 2, 3]
    assert len(set(get_texts(non_streaming))) == 4
    for choice in non_streaming.choices:
        *earlier, final = chunk_choices = streamed[choice.index]
        assert "".join(chunk_choice.text for chunk_choice in chunk_choices) == choice.text
        assert final.finish_reason == "length" and not any(
            chunk_choice.finish_reason for chunk_choice in earlier
        )
    assert last.choices == [] and last.usage == non_streaming.usage
    assert (non_streaming.usage.prompt_tokens, non_streaming.usage.completion_tokens) == (5 + 11, 24)


def test_stream_is_server_sent_events_ending_in_done(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {
        "prompt": FRANCE_PROMPT,
        "max_tokens": 3,
        "ignore_eos": True,
        "stream": True,
        "stream_options": options,
    }
    response = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "abc"})
    *events, done, rest = response.text.split("\n\n")
    assert response.headers["Content-Type"].startswith("text/event-stream")
    assert response.headers["X-Request-Id"] == "abc"
    assert (done, rest) == ("data: [DONE]", "")
    counts = [json.loads(event.removeprefix("data: "))["usage"]["completion_tokens"] for event in events]
    assert counts == sorted(counts) and counts[-2:] == [3, 3]


def test_token_id_prompts_equal_their_text(server):
    token_ids = [504, 3575, 282, 4649, 314]
    expected = get_texts(create_completion(server))
    assert get_texts(create_completion(server, token_ids)) == expected
    assert get_texts(create_completion(server, [token_ids, token_ids])) == expected * 2


@pytest.mark.parametrize("include, expected", [(False, " 5, 6"), (True, " 5, 6, 7")])
def test_stop_string_matches_across_tokens(server, include, expected):
    fields = {"stop": ", 7", "max_tokens": 500, "extra_body": {"include_stop_str_in_output": include}}
    non_streaming = create_completion(server, COUNTING_PROMPT, **fields)
    assert (get_texts(non_streaming), non_streaming.choices[0].finish_reason) == ([expected], "stop")
    assert non_streaming.usage.completion_tokens == 8
    assert (
        "".join(
            get_texts(chunk)[0] for chunk in create_completion(server, COUNTING_PROMPT, **fields, stream=True)
        )
        == expected
    )


def test_stop_token_is_in_token_ids_but_not_in_text(server):
    first, second = (
        create_completion(server, max_tokens=2, extra_body={"return_token_ids": True}).choices[0].token_ids
    )
    (choice,) = create_completion(
        server, extra_body={"stop_token_ids": [second], "return_token_ids": True}
    ).choices
    assert (choice.text, choice.token_ids, choice.finish_reason) == (" Paris", [first, second], "stop")


@pytest.mark.parametrize(
    "extra_body, text, count",
    [
        ({}, "", 1),
        ({"ignore_eos": True}, "", 6),
        ({"ignore_eos": True, "skip_special_tokens": False}, "<|im_end|>" * 6, 6),
        ({"min_tokens": 1}, " Paris", 2),
    ],
)
def test_eos_token_obeys_ignore_eos_and_min_tokens(server, extra_body, text, count):
    response = create_completion(server, logit_bias={"2": 100}, extra_body=extra_body)
    assert (get_texts(response), response.usage.completion_tokens) == ([text], count)


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-300}])
def test_sampling_from_one_candidate_is_greedy(server, fields):
    assert get_texts(create_completion(server, temperature=2, extra_body=fields)) == get_texts(
        create_completion(server)
    )


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_change_a_repetitive_output(server, penalty):
    prompt, fields = "Some words: red blue red green red", {"max_tokens": 12}
    assert get_texts(create_completion(server, prompt, **fields, extra_body={penalty: 2})) != get_texts(
        create_completion(server, prompt, **fields)
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": -(2**63)},
        {"top_k": 10**30},
        {"top_p": 1e-300},
        {"repetition_penalty": 1e-300},
        {"repetition_penalty": 1e300},
    ],
)
def test_extreme_values_are_served(server, fields):
    response = create_completion(
        server, temperature=1, max_tokens=2, extra_body={"ignore_eos": True, **fields}
    )
    assert response.usage.completion_tokens == 2


def test_repeated_prompt_reports_cached_tokens(server):
    prompt = list(range(1000, 1040))
    counts = [
        create_completion(server, prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens
        for _ in range(2)
    ]
    assert counts == [0, 32]


def test_truncation_keeps_the_last_tokens(server):
    response = create_completion(
        server, "word " * 3000 + "\n" + FRANCE_PROMPT, extra_body={"truncate_prompt_tokens": 5}
    )
    assert (get_texts(response), response.usage.prompt_tokens) == (get_texts(create_completion(server)), 5)
    response = create_completion(
        server,
        [5] * 3000,
        max_tokens=2040,
        stop="!",
        logit_bias={"17": 100},
        extra_body={"truncate_prompt_tokens": -1},
    )
    assert response.usage.prompt_tokens == 8


def test_only_equal_salts_share_the_cache(server):
    responses = [
        create_completion(server, [77] * 20, max_tokens=1, extra_body={"cache_salt": salt}) for salt in "aba"
    ]
    assert [response.usage.prompt_tokens_details.cached_tokens for response in responses] == [0, 0, 16]


def test_tokenize_and_detokenize_round_trip(server):
    tokenized = server.http.post(
        "/tokenize", json={"prompt": FRANCE_PROMPT, "return_token_strs": True}
    ).json()
    assert (tokenized["count"], tokenized["max_model_len"], tokenized["token_strs"][0]) == (5, 2048, "The")
    assert server.http.post("/detokenize", json={"tokens": tokenized["tokens"]}).json() == {
        "prompt": FRANCE_PROMPT
    }
    assert server.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    assert server.http.post("/tokenize", json={}).status_code == 400

    messages = [{"role": "user", "content": "Hi"}]
    response = server.client.chat.completions.create(
        model="smol", messages=messages, max_tokens=1, extra_body={"return_token_ids": True}
    )
    assert (
        server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
        == response.prompt_token_ids
    )


def test_models_lists_every_served_name(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [
        ("smol", 2048),
        ("alias", 2048),
    ]
