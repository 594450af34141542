"""What a whole model at a server's defaults does to the device, through its largest step and every option."""

from dataclasses import dataclass, field

import pytest
import torch

from benchmarks.gpu import harness
from benchmarks.gpu.harness import IS_DRY_RUN, select_by_mode
from pagetide.config.engine import EngineConfig
from pagetide.protocol.engine import TokenParams
from tests.gpu.helpers import PRECISIONS, record_compilations, record_synchronizations, unload_kernels
from tests.support.engine import collect_outputs, create_random_prompts, submit_prompt

OUTPUT_TOKENS = select_by_mode(8, dry_run=2)
EVERY_OPTION = TokenParams(
    max_tokens=OUTPUT_TOKENS,
    min_tokens=OUTPUT_TOKENS,
    stop_token_ids=frozenset([1]),
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    logit_bias={7: 1.0},
    logprobs=20,
    prompt_logprobs=1,
)

requires_gpu = pytest.mark.skipif(IS_DRY_RUN, reason="only a GPU can show this")


@dataclass
class Observed:
    budget: int = 0
    requests: int = 0
    results: dict = field(default_factory=dict)
    step_tokens: list = field(default_factory=list)
    used_bytes: list = field(default_factory=list)
    compiled_at_start: list = field(default_factory=list)
    compiled_later: list = field(default_factory=list)
    synchronizations: list = field(default_factory=list)


@pytest.fixture(scope="module", params=select_by_mode(PRECISIONS, dry_run=["unquantized"]))
def observed(model, tmp_path_factory, request):
    observed = Observed()
    unload_kernels()
    with record_compilations(observed.compiled_at_start):
        engine = harness.create_engine(
            harness.write_config(tmp_path_factory.mktemp("model"), model), **PRECISIONS[request.param]
        )
    observed.budget, rows = engine.info.max_num_batched_tokens, engine.info.max_num_seqs

    # Steps that keep growing are the allocator's worst case: none fits in what the last one freed.
    growing = [[length] for length in select_by_mode(range(1, observed.budget, 331), dry_run=[])]
    for lengths in [
        *growing,
        [observed.budget // rows] * rows,
        *select_by_mode([[20_000, 3, 600]], dry_run=[]),
    ]:
        for prompt in create_random_prompts(model["vocab_size"], *lengths):
            submit_prompt(engine, prompt, EVERY_OPTION)
            observed.requests += 1
        while engine.has_work:
            with (
                record_compilations(observed.compiled_later),
                record_synchronizations(observed.synchronizations),
            ):
                step = engine.step()
            collect_outputs(step, observed.results)
            observed.step_tokens.append(step.num_batched_tokens)
            free, total = (0, 0) if IS_DRY_RUN else torch.cuda.mem_get_info()
            observed.used_bytes.append(total - free)
    return observed


def test_every_request_is_served_and_a_step_fills_the_budget(observed):
    assert [len(each.token_ids) for each in observed.results.values()] == [OUTPUT_TOKENS] * observed.requests
    assert all(-50 < entry.logprob < 0 for each in observed.results.values() for entry in each.logprobs)
    assert max(observed.step_tokens) == observed.budget


@requires_gpu
def test_nothing_compiles_after_startup(observed):
    assert "_paged_attention_kernel" in observed.compiled_at_start
    assert not observed.compiled_later


@requires_gpu
def test_no_step_synchronizes_the_stream(observed):
    with record_synchronizations(control := []):
        torch.ones(1, device="cuda").item()
    assert control
    assert not set(observed.synchronizations)


@requires_gpu
def test_memory_use_approaches_but_never_exceeds_gpu_memory_utilization(observed):
    share = EngineConfig.gpu_memory_utilization * torch.cuda.mem_get_info()[1]
    assert share - 4 * 2**30 < max(observed.used_bytes) <= share
