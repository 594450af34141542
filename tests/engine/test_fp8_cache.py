"""Whole models with an FP8 KV cache, against transformers with its keys and values rounded the same way."""

import json
import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from pagetide.config.engine import EngineConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide.engine.core import Engine
from pagetide.errors import StartupError
from pagetide.models.kv_cache_dtype import resolve_kv_cache_dtype
from pagetide.protocol.engine import StepCost
from tests.kernels.conftest import create_kernels
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.engine import (
    compute_reference_logprobs,
    create_greedy_params,
    create_random_prompts,
    generate,
)
from tests.support.families import FAMILIES, write_family

RUNS_ALL_VARIANTS = bool(os.environ.get("PAGETIDE_ALL_VARIANTS"))
# Of the median logprob: a float32 rounding error can move a few keys to the next FP8 value.
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.1}
NAMES = "k_scale", "v_scale"


def get_scales(layer_index):
    """Small enough to saturate, so that another layer's scales give another output."""
    return 0.002 / (1 + layer_index), 0.001 * (1 + layer_index)


class Fp8Cache(DynamicCache):
    def __init__(self, config, get_scales):
        super().__init__(config=config)
        self._get_scales = get_scales

    def update(self, keys, values, layer_index, *args, **kwargs):
        rounded = [
            (heads / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for heads, scale in zip((keys, values), self._get_scales(layer_index), strict=True)
        ]
        return super().update(*rounded, layer_index, *args, **kwargs)


def add_tensors(directory, tensors):
    path = directory / "model.safetensors"
    save_file(load_file(path) | tensors, path, {"format": "pt"})


def add_scales(directory, names=NAMES, get_scales=get_scales, convert=torch.tensor):
    """Gives scales to each layer that has a key projection."""
    for weight_name in load_file(directory / "model.safetensors"):
        module_name, suffix, _ = weight_name.partition(".k_proj.weight")
        if suffix:
            scales = map(convert, get_scales(int(module_name.split(".")[-2])))
            add_tensors(directory, {f"{module_name}.{n}": s for n, s in zip(names, scales, strict=True)})


def create_engine(directory, backend="reference-float32", **options):
    defaults = {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 40, "kv_cache_memory_bytes": 2**22}
    return Engine(EngineConfig(model=str(directory), **defaults | options), create_kernels(backend))


def assert_matches_transformers(engine, model, get_scales=get_scales):
    """The second prompt starts with the first one's cached blocks."""
    prefix, suffix = create_random_prompts(VOCAB_SIZE, 77, 9)
    tolerance = TOLERANCE[getattr(torch, engine.info.dtype)]
    for prompt in prefix, prefix + suffix:
        (output,) = generate(engine, [prompt], create_greedy_params(8, logprobs=5))
        cache = Fp8Cache(model.config.get_text_config(), get_scales)
        expected = compute_reference_logprobs(
            lambda token_ids, cache=cache: model(token_ids, cache=cache), prompt + output.token_ids
        )
        errors = [
            torch.tensor(entry.top_logprobs) - row[entry.top_ids]
            for entry, row in zip(output.logprobs, expected[len(prompt) - 1 : -1], strict=True)
        ]
        assert torch.cat(errors).abs().median() < tolerance
    assert output.cached_tokens >= 64


@pytest.mark.parametrize(
    ("family", "backend"),
    [(family, "cpu-float32") for family in FAMILIES if RUNS_ALL_VARIANTS]
    + [("gemma4", "triton-float32")] * RUNS_ALL_VARIANTS
    + [("gemma4", "reference-float32"), ("gpt_oss", "reference-float32"), ("llama", "cpu-bfloat16")],
)
def test_fp8_cache_uses_checkpoint_scales(tmp_path, family, backend):
    model = write_family(tmp_path, family)
    add_scales(tmp_path)
    assert_matches_transformers(create_engine(tmp_path, backend), model)


@pytest.mark.parametrize("backend", ["reference-float32", *["cpu-float32"] * RUNS_ALL_VARIANTS])
def test_fp8_blocks_hold_recurrent_states(tmp_path, backend):
    # 16 tokens take 1536 bytes, and a state's blocks must be multiples of 1024.
    model = write_family(tmp_path, "qwen3_5", head_dim=48, num_key_value_heads=1)
    add_scales(tmp_path)
    engine = create_engine(tmp_path, backend)
    assert engine.executor.kv_cache_layout.block_bytes % 1024 == 0
    assert_matches_transformers(engine, model)


@pytest.mark.parametrize(
    ("names", "get_scales", "convert", "model_impl"),
    [
        (("k_proj.k_scale", "v_proj.v_scale"), get_scales, torch.tensor, "auto"),
        (("kv_scale", "kv_scale"), lambda _: (0.002, 0.002), lambda scale: torch.tensor([scale]), "auto"),
        (NAMES, get_scales, lambda scale: torch.tensor([[[scale / 2]], [[scale]]]), "auto"),
        (NAMES, get_scales, torch.tensor, "transformers"),
    ],
    ids=["ModelOpt", "one scale", "per head", "transformers backend"],
)
def test_fp8_cache_reads_each_form_of_scales(tmp_path, names, get_scales, convert, model_impl):
    model = write_family(tmp_path, "llama")
    add_scales(tmp_path, names, get_scales, convert)
    assert_matches_transformers(create_engine(tmp_path, model_impl=model_impl), model, get_scales)


def test_transformers_backend_finds_scales_in_multimodal_checkpoint(tmp_path):
    model = write_checkpoint(tmp_path, "gemma3")
    add_scales(tmp_path)
    assert_matches_transformers(create_engine(tmp_path, model_impl="transformers"), model)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    return directory, write_family(directory, "llama")


def test_fp8_cache_works_without_scales_and_with_draft_model(llama, monkeypatch):
    directory, model = llama
    engine = create_engine(directory, speculative_config=SpeculativeConfig(model=str(directory)))
    engine.cost_model.record_step = lambda *_: None
    engine.cost_model.cost = StepCost(per_step=1)
    monkeypatch.setattr(type(engine._speculator.proposer), "relative_cost", 0.0)
    assert_matches_transformers(engine, model, lambda _: (1, 1))
    assert engine.get_stats().num_accepted_tokens > 0


def test_fp8_cache_doubles_capacity(llama):
    infos = [
        create_engine(llama[0], "cpu-bfloat16", kv_cache_dtype=each).info for each in ("bfloat16", "fp8")
    ]
    assert [info.kv_cache_dtype for info in infos] == ["bfloat16", "fp8"]
    assert 2 * infos[0].kv_capacity_tokens == infos[1].kv_capacity_tokens


@pytest.mark.parametrize("value_scale", [0.0, -1.0, torch.nan, torch.inf, None])
def test_invalid_or_missing_scale_is_rejected_by_name(tmp_path, value_scale):
    write_family(tmp_path, "llama")
    scales = {"k_scale": 1.0} | ({} if value_scale is None else {"v_scale": value_scale})
    add_tensors(tmp_path, {f"model.layers.1.self_attn.{n}": torch.tensor(s) for n, s in scales.items()})
    with pytest.raises(StartupError, match=r"model\.layers\.1\.self_attn\.v_scale"):
        create_engine(tmp_path)


def test_16_bit_cache_dtype_must_equal_model_dtype(llama):
    with pytest.raises(
        StartupError, match="--kv-cache-dtype float16 differs from the model's dtype, float32"
    ):
        create_engine(llama[0], kv_cache_dtype="float16")


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ({"kv_cache_scheme": {"type": "float", "num_bits": 8}}, "fp8"),
        ({"kv_cache_quant_algo": "FP8"}, "fp8"),
        ({"kv_cache_scheme": {"type": "int", "num_bits": 8}}, "bfloat16"),
        ({"kv_cache_scheme": None}, "bfloat16"),
    ],
)
def test_auto_follows_checkpoint_unless_overridden(tmp_path, quantization, expected):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    config = EngineConfig(model=str(tmp_path))
    assert resolve_kv_cache_dtype(config, "bfloat16") == expected
    assert resolve_kv_cache_dtype(replace(config, kv_cache_dtype="bfloat16"), "bfloat16") == "bfloat16"
