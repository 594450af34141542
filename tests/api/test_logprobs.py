import math

import pytest

FRANCE_PROMPT = "The capital of France is"


def create_completion(server, prompt=FRANCE_PROMPT, **fields):
    return server.client.completions.create(model="smol", prompt=prompt, temperature=0, **fields)


def test_echoed_logprobs_match_generated_logprobs_with_a_warm_cache(server):
    prompt = "Paris is the capital of France, Rome is the capital of Italy, and the capital of Spain is"
    (generated,) = create_completion(server, prompt, max_tokens=3, logprobs=2).choices
    response = create_completion(server, prompt + generated.text, max_tokens=0, logprobs=2, echo=True)
    (echoed,) = response.choices
    logprobs = echoed.logprobs
    assert (echoed.text, response.usage.completion_tokens) == (prompt + generated.text, 0)
    assert "".join(logprobs.tokens) == echoed.text
    assert all(map(echoed.text.startswith, logprobs.tokens, logprobs.text_offset, strict=True))
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    assert logprobs.token_logprobs[-3:] == pytest.approx(generated.logprobs.token_logprobs, abs=1e-3)
    assert [max(top.values()) for top in logprobs.top_logprobs[-3:]] == logprobs.token_logprobs[-3:]
    assert {len(top) for top in logprobs.top_logprobs[1:]} == {2, 3}  # The prompt token is always included.


def test_streamed_echo_and_logprobs_match_non_streaming_response(server):
    fields = {"prompt": [504, 3575, 282, 4649, 314], "max_tokens": 3, "logprobs": 0, "echo": True}
    (non_streaming,) = create_completion(server, **fields).choices
    chunk_choices = [chunk.choices[0] for chunk in create_completion(server, **fields, stream=True)]
    assert "".join(chunk_choice.text for chunk_choice in chunk_choices) == non_streaming.text
    assert non_streaming.text.startswith(FRANCE_PROMPT + " Paris") and len(non_streaming.logprobs.tokens) == 8
    for name in ("tokens", "text_offset"):
        streamed = [item for chunk_choice in chunk_choices for item in getattr(chunk_choice.logprobs, name)]
        assert streamed == getattr(non_streaming.logprobs, name)


@pytest.mark.parametrize(
    "skip_special_tokens, expected_offsets", [(True, [0, 0]), (False, [0, len("<|im_start|>")])]
)
def test_skipped_token_does_not_advance_text_offset(server, skip_special_tokens, expected_offsets):
    fields = {"max_tokens": 2, "logprobs": 0, "logit_bias": {1: 100}}
    (choice,) = create_completion(
        server, **fields, extra_body={"skip_special_tokens": skip_special_tokens}
    ).choices
    assert choice.logprobs.text_offset == expected_offsets


def test_prompt_logprobs_have_rank_and_decoded_token(server):
    (choice,) = create_completion(
        server, FRANCE_PROMPT + " Paris", max_tokens=1, extra_body={"prompt_logprobs": 1}
    ).choices
    (paris,) = choice.prompt_logprobs[-1].values()
    assert (choice.logprobs, choice.prompt_logprobs[0], len(choice.prompt_logprobs)) == (None, None, 6)
    assert (paris["decoded_token"], paris["rank"]) == (" Paris", 1)


def test_chat_logprobs_have_the_bytes_of_split_characters(server):
    response = server.client.chat.completions.create(
        model="smol",
        messages=[{"role": "user", "content": "Hi"}],
        logprobs=True,
        top_logprobs=3,
        extra_body={"structured_outputs": {"choice": ["a🦀"]}, "prompt_logprobs": 0},
    )
    *tokens, eos = response.choices[0].logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == "a🦀"
    assert len(tokens) > 2 and eos.token == "<|im_end|>"
    for token in tokens:
        top = [candidate.logprob for candidate in token.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True) and sum(map(math.exp, top)) < 1.001
    assert len(response.prompt_logprobs) == response.usage.prompt_tokens
