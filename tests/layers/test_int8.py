"""Whole models with `quantization="int8"`."""

import json
from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide.errors import StartupError
from pagetide.layers.quantization.int8 import smooth_mlp_activations, smooth_norm_output
from pagetide.models.hub import locate_model
from tests.models.test_families import CASES
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.engine import (
    compute_reference_logprobs,
    create_greedy_params,
    create_random_prompts,
    generate,
)


def create_engine(model, quantization="int8"):
    return Engine(EngineConfig(model=str(model), quantization=quantization, kv_cache_memory_bytes=2**26))


def compute_prompt_logprobs(engine, prompt):
    (output,) = generate(engine, [prompt], create_greedy_params(1, prompt_logprobs=0))
    return torch.tensor([entry.logprob for entry in output.prompt_logprobs])


@pytest.mark.parametrize("case", CASES)
def test_each_family_is_close_to_transformers(tmp_path, case):
    family, settings = CASES[case]
    reference = write_checkpoint(tmp_path, family, **settings)
    (prompt,) = create_random_prompts(VOCAB_SIZE, 100)
    expected = compute_reference_logprobs(reference, prompt)[range(99), prompt[1:]]
    # Log-probabilities have a spread of 1.5 here.
    assert (compute_prompt_logprobs(create_engine(tmp_path), prompt) - expected).abs().mean() < 0.1


def test_real_weights_with_outliers_are_close_to_bfloat16():
    directory = locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = Tokenizer.from_file(str(directory / "tokenizer.json")).encode(topics["execmodel"]).ids[:512]
    quantized, unquantized = (
        compute_prompt_logprobs(create_engine(directory, each), prompt) for each in ("int8", None)
    )
    # Quantizing without the Hadamard rotation is off by 0.2.
    assert 0 < (quantized - unquantized).abs().mean() < 0.09
    assert (unquantized - quantized).mean().exp() < 1.02


def test_smoothing_scales_down_outlier_channels_and_changes_no_result():
    torch.manual_seed(0)
    x, norm_weight = torch.randn(5, 64), torch.ones(64)
    gate, up, down = torch.randn(96, 64), torch.randn(96, 64), torch.randn(64, 96)
    norm_weight[3], gate[7], up[7] = 16, 8 * gate[7], 8 * up[7]
    norm_weight[4] = norm_weight[5] = gate[:, 5:7] = up[:, 5:7] = up[9] = 0  # dead channels, of every kind

    def run_mlp(norm_weight, gate, up, down):
        activations = torch.nn.functional.silu(x * norm_weight @ gate.T) * (x * norm_weight @ up.T)
        return activations, activations @ down.T

    new_norm_weight, new_gate, new_up = smooth_norm_output(norm_weight, gate, up)
    smoothed, result = run_mlp(new_norm_weight, new_gate, *smooth_mlp_activations(new_gate, new_up, down))
    original, expected = run_mlp(norm_weight, gate, up, down)
    assert torch.equal(result, expected)
    assert new_norm_weight[3] == 4
    assert torch.equal(8 * smoothed[:, 7], original[:, 7])


def test_model_that_fits_only_in_int8_passes_the_memory_check(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"vocab_size": 2**30 // 96}))
    monkeypatch.setattr(host, "get_available_memory", lambda: 1.5 * 2**30)
    with pytest.raises(StartupError, match=r"weights need 2.00 GiB.*--quantization int8"):
        create_engine(tmp_path, None)
    with pytest.raises(StartupError, match=r"where config.json implies"):  # it passed the memory check
        create_engine(tmp_path)
