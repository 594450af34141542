"""What cannot be served is rejected at start-up, in one line that names the cause."""

import json

import pytest
import torch

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide.errors import StartupError
from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def directory(tmp_path):
    write_checkpoint(tmp_path)
    return tmp_path


def get_startup_error(directory, **options):
    with pytest.raises(StartupError) as raised:
        Engine(EngineConfig(model=str(directory), **options))
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["UnknownForCausalLM"], "model_type": "unknown"}, "UnknownForCausalLM"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method=bitsandbytes"),
        ({"rope_scaling": {"type": "longrope"}}, "short_factor"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "lacks 'low_freq_factor'"),
        ({"mlp_bias": True}, "lack model.layers.0.mlp.gate_proj.bias"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 64}, "config.json implies [64, 96]"),
        ({"vocab_size": 10**11}, "Out of memory: the weights need"),
    ],
)
def test_unsupported_config_is_rejected(directory, change, cause):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in get_startup_error(directory)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_truncated_or_missing_file_is_rejected(directory, name):
    path = directory / name
    path.write_bytes(path.read_bytes()[:-100])
    assert name in get_startup_error(directory)
    path.unlink()
    assert name in get_startup_error(directory)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 513}, "use at most 512"),
        ({"max_model_len": 512, "num_gpu_blocks_override": 4}, "holds 64 tokens"),
        ({"kv_cache_memory_bytes": 2**50}, "Out of memory: the KV cache needs"),
        ({"kv_cache_memory_bytes": 10}, "One KV block takes"),
        ({"block_size": 24}, "multiple of 16"),
        ({"max_num_seqs": 64, "max_num_batched_tokens": 32}, "below --max-num-seqs"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "whole prompt must fit"),
        ({"device": "cpu", "dtype": "float16"}, "float16 does not run on the CPU"),
    ],
)
def test_invalid_options_are_rejected(directory, options, cause):
    assert cause in get_startup_error(directory, **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_missing_gpu_is_an_error_with_device_cuda(directory):
    assert "--device cuda was requested" in get_startup_error(directory, device="cuda")


def test_context_length_is_reduced_to_fit_the_kv_cache_with_a_warning(directory, caplog):
    assert Engine(EngineConfig(model=str(directory), num_gpu_blocks_override=4)).info.max_model_len == 64
    assert "reduced from 512 to 64" in caplog.text


def test_kv_cache_is_sized_within_the_available_memory(directory, monkeypatch):
    monkeypatch.setattr(host, "get_available_memory", lambda: 300 * 2**20)
    info = Engine(EngineConfig(model=str(directory), device="cpu")).info
    token_bytes = 2 * 2 * 2 * 16 * 2  # layers, keys and values, heads, width, bytes; padding adds to it
    assert 0 < info.num_blocks * info.block_size * token_bytes < 22 * 2**20


@pytest.mark.parametrize(("half", "name"), [(0, "model.embed_tokens.weight"), (1, "model.norm.weight")])
def test_weight_file_with_one_half_zeroed_is_rejected(directory, half, name):
    data = bytearray((directory / "model.safetensors").read_bytes())
    header_size = 8 + int.from_bytes(data[:8], "little")
    half_size = (len(data) - header_size) // 2
    start = header_size + half * half_size
    data[start : start + half_size] = bytes(half_size)
    (directory / "model.safetensors").write_bytes(data)
    assert f"{name} is all zeros" in get_startup_error(directory)
