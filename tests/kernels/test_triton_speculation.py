"""Drafts made and verified over the Triton kernels, at padded sizes, with overlapping steps."""

from dataclasses import replace

import pytest
import torch

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide.engine.core import Engine
from pagetide.engine.spec_decode.draft_model import DraftModelProposer
from pagetide.protocol.engine import StepCost, TokenParams
from pagetide_kernels.reference import ReferenceKernels
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.engine import create_greedy_params, create_random_prompts, generate, get_token_ids

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def test_draft_model_changes_no_token(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "get_available_memory", lambda: 2**32)  # `make test-gpu` does without psutil
    monkeypatch.setattr(DraftModelProposer, "relative_cost", 0.01)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1}
    write_checkpoint(tmp_path / "model", **shape)
    write_checkpoint(tmp_path / "draft", rms_norm_eps=0.01, **shape)  # similar, not equal
    prompts, params = (
        create_random_prompts(VOCAB_SIZE, 13, 3),
        [create_greedy_params(9), TokenParams(max_tokens=9, seed=3)],
    )
    config = EngineConfig(model=str(tmp_path / "model"), max_num_seqs=2, max_num_batched_tokens=16)
    expected = generate(Engine(config, ReferenceKernels(torch.device("cpu"), torch.float32)), prompts, params)

    speculation = SpeculativeConfig(model=str(tmp_path / "draft"), num_speculative_tokens=2)
    kernels = pytest.importorskip("pagetide_kernels.triton").TritonKernels(DEVICE, torch.float32)
    engine = Engine(replace(config, speculative_config=speculation, num_gpu_blocks_override=32), kernels)
    engine.overlaps_steps = True
    engine.cost_model.cost, engine.cost_model.record_step = StepCost(per_step=1), lambda *_: None
    assert get_token_ids(generate(engine, prompts, params)) == get_token_ids(expected)
    assert 0 < engine.get_stats().num_accepted_tokens < engine.get_stats().num_draft_tokens
