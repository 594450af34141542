"""The transformers backend equals transformers on the CPU's kernels. `make survey` covers every type."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from pagetide.config.engine import EngineConfig
from pagetide.distributed.group import TorchGroup, bind_to_loopback
from pagetide.engine.core import Engine
from pagetide.errors import StartupError
from pagetide.inputs.tokenizer import Tokenizer
from pagetide.models.hub import locate_model
from pagetide.models.resolve import resolve_model_config
from pagetide.protocol.engine import EngineInfo
from pagetide.protocol.executor import BlockTableUpdate, ScheduledSequence, SchedulerOutput
from pagetide.protocol.kv_cache import plan_kv_cache_layout
from pagetide.worker.worker import Worker
from pagetide_kernels.cpu import CpuKernels
from pagetide_kernels.cpu.capture import PaddedForward
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import compute_reference_logprobs, create_greedy_params, generate
from tests.support.transformers_models import (
    TOLERANCE,
    VOCAB_SIZE,
    create_engine,
    create_small_config,
    measure_logprob_error,
    write_small_model,
)

CPU = torch.device("cpu")
GPT2 = "openai-community/gpt2"
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "attention_multiplier": 0.1,
}
# Each case's `model_type`, and its differences from the small config.
CASES = {
    "Phi-3": ("phi3", {"sliding_window": 24}),
    "Phi-4 mini": ("phi3", {"tie_word_embeddings": True, "rope_parameters": {"partial_rotary_factor": 0.75}}),
    "Phi-2": ("phi", {}),
    "Granite": ("granite", GRANITE),
    "Granite MoE": ("granitemoe", GRANITE),
    "Gemma 2": ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "OLMo 3": ("olmo3", {}),
    "OLMo, clamped QKV": ("olmo", {"clip_qkv": 1.5}),
    "SmolLM3": ("smollm3", {}),
    "Cohere, interleaved RoPE": ("cohere", {}),
    "GPT-2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "Llama, padded heads and MLP biases": (
        "llama",
        {"head_dim": 24, "mlp_bias": True, "intermediate_size": 90},
    ),
}


def write_case(directory, case):
    model_type, settings = CASES[case]
    return write_small_model(directory, create_small_config(model_type, **settings))


def write_config(directory, model_type, /, **changes):
    fields = create_small_config(model_type).to_dict() | {"model_type": model_type} | changes
    (directory / "config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize("case", CASES)
def test_logprobs_equal_transformers(tmp_path, caplog, case):
    model = write_case(tmp_path, case)
    assert measure_logprob_error(create_engine(tmp_path, model_impl="auto"), model) < TOLERANCE
    assert "Running eagerly" not in caplog.text


@pytest.mark.parametrize("case", ["Phi-3", "Granite", "SmolLM3"])
def test_fused_model_has_no_torch_operations(tmp_path, monkeypatch, case):
    write_case(tmp_path, case)
    monkeypatch.setattr(PaddedForward, "__init__", lambda *_: pytest.fail("The forward pass calls torch."))
    create_engine(tmp_path)


@pytest.mark.parametrize("max_model_len, factor_name", [(64, "short_factor"), (128, "long_factor")])
def test_longrope_factors_follow_max_model_len(tmp_path, max_model_len, factor_name):
    factors = {"short_factor": [1 + index / 8 for index in range(8)], "long_factor": [4.0] * 8}

    def write_phi3(directory, factors):
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64} | factors
        config = create_small_config("phi3", rope_parameters=rope, original_max_position_embeddings=64)
        return write_small_model(directory, config)

    write_phi3(tmp_path, factors)
    reference = write_phi3(tmp_path / "reference", dict.fromkeys(factors, factors[factor_name]))
    assert measure_logprob_error(create_engine(tmp_path, max_model_len=max_model_len), reference) < TOLERANCE


@pytest.mark.parametrize(
    "case, world_size", [("Phi-4 mini", 4), ("Granite MoE", 2), ("OLMo, clamped QKV", 2), ("Phi-2", 2)]
)
def test_tensor_parallel_logprobs_equal_transformers(tmp_path, case, world_size):
    prompt = list(range(0, VOCAB_SIZE, 10))
    expected = compute_reference_logprobs(write_case(tmp_path, case), prompt)
    config, model_config = EngineConfig(model=str(tmp_path)), resolve_model_config(tmp_path, "auto")

    def create_worker(rank):
        group = TorchGroup(tmp_path, rank, world_size, CPU)
        return Worker(config, model_config, CpuKernels(CPU, torch.float32), group)

    def run_rank(worker):
        layout = plan_kv_cache_layout(worker.kv_cache_specs, 16)
        worker.initialize_cache(EngineInfo("cpu", "", VOCAB_SIZE, 32, 1, 32, 16, 2), layout)
        token_ids = prompt if worker is workers[0] else [0] * len(prompt)  # as with overlapped steps
        scheduled = ScheduledSequence(0, 0, 0, len(prompt), token_ids, True, True, True)
        worker.execute_model(SchedulerOutput([scheduled], [BlockTableUpdate(0, 0, 0, [0, 1])]))
        return worker.compute_logits(range(len(prompt))).log_softmax(1)

    with bind_to_loopback(), ThreadPoolExecutor(world_size) as threads:
        workers = list(threads.map(create_worker, range(world_size)))
        for worker in workers:  # building a model in transformers is not thread-safe
            worker.load_model()
        logprobs, *_ = threads.map(run_rank, workers)
    torch.testing.assert_close(logprobs, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    "case, options",
    [
        ("Granite MoE", {}),
        ("OLMo 3", {}),
        ("Phi-4 mini", {"quantization": "int8"}),
        ("GPT-2", {"quantization": "int8"}),
    ],
)
def test_reduced_precision_is_close_to_transformers(tmp_path, case, options):
    model = write_case(tmp_path, case)
    assert measure_logprob_error(create_engine(tmp_path, dtype="bfloat16", **options), model) < 0.5


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2_moe", "apertus"])
def test_dummy_weights_need_only_the_config(tmp_path, model_type):
    write_config(tmp_path, model_type)
    (output,) = generate(
        create_engine(tmp_path, load_format="dummy", dtype="bfloat16"), [[5, 6]], create_greedy_params(3)
    )
    assert (len(output.token_ids), output.error) == (3, None)


@pytest.mark.parametrize(
    "model_type, changes, message",
    [
        ("falcon", {"alibi": True}, "falcon is not supported .*ALiBi"),
        ("bert", {"is_decoder": False}, "bidirectional|neither causal"),
        ("granite", {"is_causal": False}, "neither causal"),
        ("granitemoe", {"hidden_act": "relu"}, "experts are not SwiGLU"),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "convolution"),
        ("bloom", {}, "attention interface"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "served only as GPT2LMHeadModel"),
        ("gpt2", {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "never run"),
        ("phi3", {"quantization_config": {"quant_method": "hqq"}}, "quant_method=hqq"),
        ("phi3", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("llama", {"logit_scale": 2.0, "mlp_bias": True}, "logit_scale=2.0"),
    ],
)
def test_unsupported_config_is_rejected_without_weights(tmp_path, model_type, changes, message):
    write_config(tmp_path, model_type, **changes)
    for model_impl in "auto", "transformers":
        with pytest.raises(StartupError, match=message):
            resolve_model_config(tmp_path, model_impl)


@pytest.mark.parametrize(
    "edit_tensors, message",
    [
        (lambda tensors: tensors.update({"model.layers.0.extra.weight": torch.ones(2)}), "include .*extra"),
        (lambda tensors: tensors.pop("model.layers.1.input_layernorm.weight"), "lack .*input_layernorm"),
        (lambda tensors: tensors.pop("model.layers.1.mlp.experts.2.up_proj.weight"), "the 4 experts"),
    ],
)
def test_mismatched_checkpoint_is_rejected(tmp_path, edit_tensors, message):
    write_small_model(tmp_path, create_small_config("olmoe"))
    edit_tensors(tensors := load_file(tmp_path / "model.safetensors"))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        create_engine(tmp_path)


def test_real_gpt2_equals_transformers():
    directory, text = locate_model(GPT2), "The capital of France is Paris, and the capital of Italy is"
    prompt = Tokenizer(directory).encode(text, add_special_tokens=True)
    assert prompt == AutoTokenizer.from_pretrained(directory).encode(text)
    engine = Engine(EngineConfig(model=GPT2, dtype="float32", max_num_batched_tokens=16, max_num_seqs=1))
    (output,) = generate(engine, [prompt], create_greedy_params(8, logprobs=1))
    model = AutoModelForCausalLM.from_pretrained(directory)
    expected = compute_reference_logprobs(model, prompt + output.token_ids)[len(prompt) - 1 : -1].max(1)
    assert output.token_ids == expected.indices.tolist()
    assert [each.logprob for each in output.logprobs] == pytest.approx(
        expected.values.tolist(), abs=TOLERANCE
    )


def test_native_models_and_the_api_process_never_import_transformers(tmp_path):
    write_checkpoint(tmp_path / "native")
    write_config(tmp_path, "gpt2")
    script = f"""
import sys
from pagetide.config.engine import EngineConfig
from pagetide.inputs.model_files import prepare_model_directory
prepare_model_directory(EngineConfig(model={str(tmp_path)!r}))  # as the API process does
print("torch" in sys.modules)

import pagetide.llm
from pagetide.engine.core import Engine
Engine(EngineConfig(model={str(tmp_path / "native")!r}, dtype="float32"))
print("transformers" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert process.stdout.split() == ["False", "False"], process.stderr
