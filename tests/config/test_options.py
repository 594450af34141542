import argparse
from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest

from pagetide.api import command, flags_page
from pagetide.config import options
from pagetide.config.engine import EngineConfig
from pagetide.config.router import RouterConfig
from pagetide.config.server import ServerConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide.config.text import TextConfig
from pagetide.errors import StartupError

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    "flags, name, value",
    [
        ("--max-model-len 8k", "max_model_len", 8000),
        ("--max-model-len 8K", "max_model_len", 8192),
        ("--max-model-len auto", "max_model_len", None),
        ("--kv-cache-memory-bytes 1.5G", "kv_cache_memory_bytes", 3 * 2**29),
        ("--gpu-memory-utilization 0.5", "gpu_memory_utilization", 0.5),
        ("--no-enable-prefix-caching", "enable_prefix_caching", False),
        ("--max-batch-size 3", "max_num_seqs", 3),
        ("--dtype half", "dtype", "float16"),
        ("--kv-cache-dtype fp8_e4m3", "kv_cache_dtype", "fp8"),
        ("--quantization gptq_marlin", "quantization", "gptq"),
        ("--max-model-len -1", "max_model_len", None),
        ("--enforce-eager", "enforce_eager", True),
        ("--revision 123", "revision", "123"),
        ('--speculative-config {"model":"d"}', "speculative_config", SpeculativeConfig(model="d")),
    ],
)
def test_flags_are_converted_to_config_fields(flags, name, value):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    values = vars(parser.parse_args(["--model", "m", *flags.split()]))
    assert options.build_config(EngineConfig, values) == EngineConfig(model="m", **{name: value})


@pytest.mark.parametrize("config", [ServerConfig, RouterConfig, TextConfig, EngineConfig])
@pytest.mark.parametrize("value", ["-2", "nan", "inf"])
def test_numeric_options_reject_out_of_range_values(config, value):
    for field in fields(config):
        if {int, float} & {field.type, *get_args(field.type)} and field.name != "seed":
            with pytest.raises(StartupError, match=field.name.replace("_", "-")):
                options.build_config(config, {"model": "m", field.name: value})


@pytest.mark.parametrize(
    "value, message",
    [
        ("ngram", "is not JSON"),
        ("[]", "Expected `object"),
        ("{}", 'set a draft "model"'),
        ({"method": "eagle"}, "'eagle'"),
        ({"method": "ngram", "disable_by_batch_size": 4}, "no key 'disable_by_batch_size'"),
        ({"method": "ngram", "model": "d"}, "model requires"),
        ({"model": "d", "prompt_lookup_max": 4}, "prompt_lookup_max requires"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens must be at least 1"),
        ({"method": "ngram", "prompt_lookup_min": 0}, "prompt_lookup_min must be from 1"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "at most prompt_lookup_max"),
    ],
)
def test_invalid_speculative_config_error_names_the_key(value, message):
    with pytest.raises(StartupError, match=f"--speculative-config.*{message}"):
        options.build_config(EngineConfig, {"model": "m", "speculative_config": value})


def test_flags_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "flags.md"
    assert page.read_text() == flags_page.render_page(), (
        "Run: python -m pagetide.api.flags_page > docs/flags.md"
    )
