"""Ranks in real processes give a single rank's float32 tokens, and stop together."""

import gc
import itertools
import os
import threading
from concurrent.futures import Future

import psutil
import pytest
import torch

from pagetide.config import host
from pagetide.config.engine import EngineConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide.distributed.group import TorchGroup
from pagetide.engine.core import Engine
from pagetide.engine.cost_model import CostModel
from pagetide.engine.spec_decode.draft_model import DraftModelProposer
from pagetide.errors import StartupError
from pagetide.executor.multiprocess import WORKER_MODULE, MultiprocessExecutor
from pagetide.protocol.engine import StepCost, TokenParams
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.engine import (
    create_greedy_params,
    create_random_prompts,
    generate,
    get_token_ids,
    submit_prompt,
)
from tests.support.servers import MODEL, has_exited, wait_until

PROMPTS = create_random_prompts(VOCAB_SIZE, 15, 16, 31, 33)
PARAMS = [
    create_greedy_params(20, logit_bias=dict.fromkeys([0, 300], 30.0)),  # so that it repeats itself
    TokenParams(max_tokens=20, seed=1, top_p=0.9, repetition_penalty=1.3),
    create_greedy_params(20),
    create_greedy_params(3, logprobs=2, prompt_logprobs=1),
]
NO_DRAFT_PAYS, EVERY_DRAFT_PAYS = StepCost(per_token=1), StepCost(per_step=1)

FAMILIES = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 24},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
}
CASES = [("qwen3", 2, "ngram"), ("qwen2", 4, "draft_model")]
if os.environ.get("PAGETIDE_ALL_VARIANTS"):
    splits = [*itertools.product(FAMILIES, (2, 4)), (MODEL, 3)]
    CASES = [(*split, method) for split in splits for method in ("ngram", "draft_model")]


def list_worker_processes():
    alive = [child for child in psutil.Process().children() if not has_exited(child)]
    return [child for child in alive if WORKER_MODULE in child.cmdline()]


def list_logprobs(output):
    return [entry.logprob for entry in output.prompt_logprobs + output.logprobs]


def create_engine(model, **more):
    settings = {"model": str(model), "device": "cpu", "dtype": "float32", "max_num_batched_tokens": 32}
    return Engine(EngineConfig(**settings | more))


@pytest.fixture
def model(request, tmp_path):
    if (name := getattr(request, "param", "qwen2")) == MODEL:
        return name
    write_checkpoint(tmp_path, name, num_attention_heads=8, **FAMILIES[name])
    return tmp_path


@pytest.mark.parametrize(("model", "size", "method"), CASES, indirect=["model"])
def test_output_equals_a_single_ranks(model, monkeypatch, size, method):
    expected = generate(create_engine(model), PROMPTS, PARAMS)
    monkeypatch.setattr(DraftModelProposer, "relative_cost", 0.01)
    drafts = SpeculativeConfig(method=method, model=str(model) if method == "draft_model" else None)
    engine = create_engine(
        model, tensor_parallel_size=size, num_gpu_blocks_override=7, speculative_config=drafts
    )
    assert len(ranks := list_worker_processes()) == size - 1

    for cost, overlaps in [(NO_DRAFT_PAYS, False), (NO_DRAFT_PAYS, True), (EVERY_DRAFT_PAYS, True)]:
        monkeypatch.setattr(CostModel, "cost", property(lambda _, cost=cost: cost, lambda *_: None), False)
        engine.overlaps_steps = overlaps
        outputs = generate(engine, PROMPTS, PARAMS)
        assert get_token_ids(outputs) == get_token_ids(expected)
        assert list_logprobs(outputs[-1]) == pytest.approx(list_logprobs(expected[-1]), abs=3e-4)
        assert (engine.get_stats().num_accepted_tokens > 0) == (cost is EVERY_DRAFT_PAYS)
    assert engine.get_stats().num_preemptions > 0
    assert engine.get_stats().prefix_cache_hits > 0

    del engine
    gc.collect()
    assert all(map(has_exited, ranks))


def test_worker_death_during_a_step_fails_that_and_every_later_step(model, monkeypatch):
    all_reduce, victims = TorchGroup.all_reduce, []

    def kill_then_all_reduce(group, x):
        while victims:
            victims.pop().kill()
        all_reduce(group, x)

    monkeypatch.setattr(TorchGroup, "all_reduce", kill_then_all_reduce)
    engine = create_engine(model, tensor_parallel_size=2)
    submit_prompt(engine, [1, 2, 3], create_greedy_params(9))
    engine.step()
    victims += list_worker_processes()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="Rank 1 was killed"):
            engine.step()


def test_worker_death_before_the_rendezvous_fails_startup(model, monkeypatch):
    join_group = TorchGroup.__init__

    def kill_then_join(*args):
        max(list_worker_processes(), key=lambda each: each.cmdline()[-2]).kill()
        join_group(*args)

    monkeypatch.setattr(TorchGroup, "__init__", kill_then_join)
    with pytest.raises(StartupError, match="Rank 3 was killed"):
        create_engine(model, tensor_parallel_size=4)
    wait_until(lambda: not list_worker_processes(), "the other ranks to end")


def test_startup_error_leaves_no_worker_running(model, monkeypatch):
    monkeypatch.setattr(host, "get_available_memory", lambda: 1000)
    with pytest.raises(StartupError, match=r"the weights need .* on each rank") as raised:
        create_engine(model, tensor_parallel_size=2)
    assert (
        raised.traceback and not list_worker_processes()
    )  # although the traceback still references the engine


def test_cores_are_divided_among_ranks_until_the_executor_is_deleted(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(host, "count_usable_cores", lambda: 7)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", (counts := []).append)
    MultiprocessExecutor(2, None)
    assert counts == [3, 16]


def test_error_in_rank_0_kills_the_workers_without_waiting_for_nccl(model, monkeypatch):
    aborting, graphs_freed = Future(), threading.Event()

    def abort_like_nccl(_):
        aborting.set_result(threading.current_thread())
        graphs_freed.wait(10)

    monkeypatch.setattr(TorchGroup, "abort", abort_like_nccl)
    engine = create_engine(model, tensor_parallel_size=2)
    monkeypatch.setattr(TorchGroup, "gather", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        generate(engine, [[1]], create_greedy_params(1))
    assert not list_worker_processes()
    assert aborting.result(10).daemon
    graphs_freed.set()
