import json

import pytest

from pagetide import SamplingParams
from pagetide.errors import StartupError
from pagetide.inputs.generation_config import GenerationDefaults

PUBLISHED = {"temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 50, "eos_token_id": [7, 8]}


@pytest.mark.parametrize(
    "published, requested, expected",
    [
        ({}, {}, {"temperature": 1, "top_p": 1, "top_k": 0, "max_tokens": 16, "stop_token_ids": {2}}),
        ({}, {"max_tokens": None}, {"max_tokens": 100}),
        ({}, {"max_tokens": 10**30}, {"max_tokens": 100}),
        ({"repetition_penalty": 1.05}, {}, {"repetition_penalty": 1.05}),
        (PUBLISHED, {}, {"temperature": 0.6, "top_p": 1, "top_k": 20, "max_tokens": 50}),
        (PUBLISHED, {"temperature": 0, "top_k": -1}, {"temperature": 0, "top_k": 0}),
        (PUBLISHED, {"max_tokens": 16}, {"max_tokens": 16}),
        (PUBLISHED, {"stop_token_ids": [9]}, {"stop_token_ids": {2, 7, 8, 9}}),
        (PUBLISHED, {"stop_token_ids": [9], "ignore_eos": True}, {"stop_token_ids": {9}}),
    ],
)
def test_request_overrides_model_defaults_and_neutral_values(
    tmp_path, tokenizer, published, requested, expected
):
    (tmp_path / "generation_config.json").write_text(json.dumps(published))
    params = GenerationDefaults(tmp_path, tokenizer).resolve_params(
        SamplingParams(**requested), token_limit=100, vocab_size=1000
    )
    assert {name: getattr(params, name) for name in expected} == expected


def test_generation_config_override_keeps_the_model_eos_ids(tmp_path, tokenizer):
    (tmp_path / "generation_config.json").write_text(json.dumps(PUBLISHED))
    (other := tmp_path / "other").mkdir()
    (other / "generation_config.json").write_text('{"temperature": 0.3}')
    for source, temperature in [("vllm", 1), (str(other), 0.3)]:
        params = GenerationDefaults(tmp_path, tokenizer, source).resolve_params(
            SamplingParams(), token_limit=9, vocab_size=99
        )
        assert (params.temperature, params.top_k, params.stop_token_ids) == (temperature, 0, {2, 7, 8})
    with pytest.raises(StartupError, match="--generation-config"):
        GenerationDefaults(tmp_path, tokenizer, "missing")


@pytest.mark.parametrize(
    "content, message", [('{"top_p": 3}', "invalid top_p"), ("{", "not JSON"), ("[]", "object")]
)
def test_invalid_generation_config_fails_at_startup(tmp_path, tokenizer, content, message):
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(StartupError, match=message):
        GenerationDefaults(tmp_path, tokenizer)


def test_eos_ids_of_a_multimodal_checkpoint_may_be_in_text_config(tmp_path, tokenizer):
    (tmp_path / "config.json").write_text('{"eos_token_id": null, "text_config": {"eos_token_id": [7, 9]}}')
    assert GenerationDefaults(tmp_path, tokenizer).eos_token_ids == {2, 7, 9}
