"""Each family, in each form that its checkpoints are published in, gives transformers' logits."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide.errors import StartupError
from pagetide.models.weights import Checkpoint
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.engine import (
    compute_reference_logprobs,
    create_greedy_params,
    create_random_prompts,
    generate,
)

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
CASES = {
    "Llama 2": ("llama", {"num_key_value_heads": 6, "stored_as": torch.float16}),
    "Llama 3.1": ("llama", {"rope_parameters": LLAMA3, "stored_as": torch.bfloat16}),
    "Llama 3.3, sharded": ("llama", {"rope_parameters": LLAMA3, "max_shard_size": "200KB"}),
    "Llama, tied": ("llama", {"tie_word_embeddings": True}),
    "Llama, linear RoPE and biases": ("llama", {"rope_parameters": LINEAR, "attention_bias": True}),
    "Llama, dynamic RoPE": ("llama", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}),
    "Mistral, windowed": ("mistral", {"sliding_window": 24}),
    "Mistral, explicit head size": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "Qwen2, unused window": ("qwen2", {"sliding_window": 20, "tie_word_embeddings": True}),
    "Qwen2, some layers windowed": ("qwen2", QWEN_WINDOW),
    "Qwen2.5, YaRN": ("qwen2", {"rope_parameters": YARN}),
    "Llama, YaRN's amplitude": ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "Qwen3": ("qwen3", {"head_dim": 128}),
}


def rewrite_as_transformers_4(path, settings):
    config = json.loads(path.read_text())
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    scaling["type"] = scaling.pop("rope_type")
    config["rope_scaling"] = None if scaling["type"] == "default" else scaling
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    if "sliding_window" in settings:
        config["sliding_window"] = settings["sliding_window"]
    if "head_dim" not in settings:
        del config["head_dim"]
    path.write_text(json.dumps(config))


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(directory, reference):
    engine = Engine(EngineConfig(model=str(directory), dtype="float32", max_num_batched_tokens=64))
    (prompt,) = create_random_prompts(VOCAB_SIZE, 150)
    (output,) = generate(
        engine, [prompt], create_greedy_params(10, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE)
    )

    entries = output.prompt_logprobs + output.logprobs
    ids, logprobs = (
        torch.tensor([s.top_ids for s in entries]),
        torch.tensor([s.top_logprobs for s in entries]),
    )
    expected = compute_reference_logprobs(reference, prompt + output.token_ids)[:-1]
    torch.testing.assert_close(logprobs, expected.gather(1, ids), atol=3e-4, rtol=0)


@pytest.mark.parametrize("older_form", [False, True], ids=["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers(tmp_path, case, older_form):
    family, settings = CASES[case]
    reference = write_checkpoint(tmp_path, family, **settings)
    if older_form:
        rewrite_as_transformers_4(tmp_path / "config.json", settings)
    assert_same_logits(tmp_path, reference)


def test_mistral_may_use_a_sliding_window_in_only_some_layers(tmp_path):
    layer_types = ["full_attention", "sliding_attention"]
    reference = write_checkpoint(tmp_path, "ministral", sliding_window=24, layer_types=layer_types)
    edit_config(tmp_path, model_type="mistral", architectures=["MistralForCausalLM"])  # as it was published
    assert_same_logits(tmp_path, reference)


@pytest.mark.parametrize(
    "source_family, family, fields",
    [
        ("qwen2", "llama", {"qkv_bias": True}),
        ("llama", "llama", {"bias": True, "attention_bias": False}),
        ("llama", "mistral", {"attention_bias": True}),
        ("mistral", "llama", {"sliding_window": 24}),
    ],
)
def test_fields_that_only_vllm_reads_are_honored(tmp_path, source_family, family, fields):
    settings = {"llama": {"attention_bias": True}, "mistral": fields, "qwen2": {}}[source_family]
    reference = write_checkpoint(tmp_path, source_family, **settings)
    edit_config(tmp_path, model_type=family, architectures=[f"{family.title()}ForCausalLM"], **fields)
    assert_same_logits(tmp_path, reference)


def add_tensors(directory, tensors):
    stored = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    save_file(stored | tensors, directory / "model.safetensors")


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.0.self_attn.k_norm.weight",
        "model.layers.0.mlp.down_proj.bias",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_unused_tensor_that_would_change_the_output_is_rejected(tmp_path, name):
    write_checkpoint(tmp_path)
    add_tensors(tmp_path, {name: torch.ones(96)})
    with pytest.raises(StartupError, match=f"include {name},"):
        Engine(EngineConfig(model=str(tmp_path)))


def test_unused_tensors_that_cannot_change_the_output_are_ignored(tmp_path):
    reference = write_checkpoint(tmp_path)
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.eh_proj.weight", "v_head.weight"]
    add_tensors(tmp_path, {name: torch.ones(8) for name in names} | {"lm_head.bias": torch.zeros(VOCAB_SIZE)})
    assert_same_logits(tmp_path, reference)


def test_tied_embeddings_may_be_saved_as_the_lm_head(tmp_path):
    reference = write_checkpoint(tmp_path, tie_word_embeddings=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same_logits(tmp_path, reference)


def test_distinct_lm_head_is_used_even_if_the_config_ties_it(tmp_path):
    write_checkpoint(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_same_logits(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_two_copies_of_a_tied_table_are_loaded_once(tmp_path):
    save_file(
        {f"{name}.weight": torch.ones(2, 2) for name in ("embed", "head")}, tmp_path / "model.safetensors"
    )
    assert len(Checkpoint(tmp_path).list_tied_names("embed", "head")) == 1


def test_dummy_weights_need_only_the_config(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    engine = Engine(EngineConfig(model=str(tmp_path), load_format="dummy"))
    (output,) = generate(engine, [[1, 2, 3]], create_greedy_params(5, logprobs=0))
    assert [-10 < entry.logprob < 0 for entry in output.logprobs] == [True] * 5


@pytest.mark.parametrize(
    ("family", "settings"), [("mistral", {"sliding_window": 24}), ("qwen2", QWEN_WINDOW)]
)
def test_freeing_blocks_outside_the_window_changes_no_output(tmp_path, family, settings):
    """Blocks are scarce, so those that a window frees are reused at once, also through preemption."""
    reference = write_checkpoint(tmp_path, family, **settings)
    engine = Engine(
        EngineConfig(
            model=str(tmp_path), dtype="float32", num_gpu_blocks_override=14, max_num_batched_tokens=32
        )
    )
    prefix, *suffixes = create_random_prompts(VOCAB_SIZE, 96, 5, 40, 70, 9, 22)
    prompts = [prefix + suffix for suffix in suffixes]
    outputs = generate(engine, prompts, create_greedy_params(50, logprobs=0))
    for prompt, output in zip(prompts, outputs, strict=True):
        expected = compute_reference_logprobs(reference, prompt + output.token_ids)[
            len(prompt) - 1 : -1
        ].amax(1)
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected.tolist(), abs=3e-4)
    assert engine.get_stats().prefix_cache_hits > 0
    assert engine.get_stats().kv_cache_usage == 0
