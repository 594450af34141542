"""Whole models on the CPU backend: one recorded program, from kernels that an image has precompiled."""

import runpy

import pytest

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from pagetide_kernels.cpu import capture, compiler
from tests.support.engine import create_greedy_params, create_random_prompts, generate, get_token_ids
from tests.support.families import write_family

OPTIONS = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 64}


@pytest.mark.parametrize("kernels", ["cpu-bfloat16"], indirect=True)
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gemma4_moe", "gpt_oss"])
def test_family_replays_one_program_of_precompiled_kernels(tmp_path, monkeypatch, kernels, family):
    monkeypatch.setattr(host, "get_available_memory", lambda: 2**32)
    monkeypatch.setattr(capture, "PaddedForward", lambda *_: pytest.fail("The forward pass calls torch"))
    variants = set()
    compile_kernel = compiler._compile_kernel
    monkeypatch.setattr(compiler, "_compile_kernel", lambda *key: variants.add(key) or compile_kernel(*key))
    runpy.run_module("pagetide_kernels.cpu")
    precompiled_variants = set(variants)
    write_family(tmp_path, family)

    # Steps mix decoding with prompts, whose rows a replay drops after the last attention layer.
    prompts = create_random_prompts(300, 3, 50, 21)
    replayed, eager = (
        generate(
            Engine(EngineConfig(model=str(tmp_path), enforce_eager=enforce_eager, **OPTIONS), kernels),
            prompts,
            create_greedy_params(4),
        )
        for enforce_eager in (False, True)
    )
    assert [output.finish_reason for output in replayed] == ["length"] * 3
    assert get_token_ids(replayed) == get_token_ids(eager)
    assert variants == precompiled_variants
