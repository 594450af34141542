"""Compares speculative with ordinary decoding, on real text, in process.

The two engines alternate every few steps, so that noise on the machine affects both equally.
"""

import itertools
import time
from collections import deque
from functools import partial
from typing import NamedTuple

from benchmarks import prompts
from benchmarks.context import BenchmarkContext, Row
from pagetide.config.speculative import SpeculativeConfig
from pagetide.config.text import TextConfig
from pagetide.engine.core import Engine
from pagetide.inputs.chat import ChatOptions
from pagetide.inputs.processor import TextAssets
from pagetide.protocol.engine import NewSequence, TokenParams

DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STEPS_PER_SLICE = 8
_sequence_ids = itertools.count()


class Case(NamedTuple):
    messages: list[str]
    num_clients: int = 1
    temperature: float = 0.0
    max_tokens: int = 256


CASES = {
    "editing": Case(prompts.build_editing_prompts()),
    "extraction": Case(prompts.build_extraction_prompts()),
    **{
        f"chat, {clients} at once": Case(prompts.build_chat_prompts(max(4, 2 * clients)), clients, 0.7, 128)
        for clients in (1, 4, 16, 32)
    },
}


def measure_ngram(context: BenchmarkContext) -> list[Row]:
    return _compare_with_baseline(context, SpeculativeConfig(method="ngram"))


def measure_draft_model(context: BenchmarkContext) -> list[Row]:
    return _compare_with_baseline(context, SpeculativeConfig(model=DRAFT_MODEL))


def _compare_with_baseline(context: BenchmarkContext, config: SpeculativeConfig) -> list[Row]:
    engines = context.create_engine(), context.create_engine(speculative_config=config)
    run_trial = partial(_run_trial, engines, TextAssets(context.model_directory, TextConfig()))
    run_trial(Case(prompts.build_chat_prompts(8), 8, max_tokens=16), 0)
    medians = context.run_interleaved({name: partial(run_trial, case) for name, case in CASES.items()})
    return [{"case": name, **result} for name, result in medians.items()]


def _run_trial(engines: tuple[Engine, Engine], assets: TextAssets, case: Case, seed: int) -> Row:
    before = engines[1].get_stats()
    baseline, speculative = runs = [_EngineRun(engine, assets, case, seed) for engine in engines]
    while unfinished := [run for run in runs if not run.is_finished]:
        min(unfinished, key=lambda run: run.num_tokens).run_slice()
    after = engines[1].get_stats()
    accepted = after.num_accepted_tokens - before.num_accepted_tokens
    return {
        "plain_tokens_per_second": baseline.tokens_per_second,
        "tokens_per_second": speculative.tokens_per_second,
        "speedup": speculative.tokens_per_second / baseline.tokens_per_second,
        "share_of_drafts_accepted": accepted / max(1, after.num_draft_tokens - before.num_draft_tokens),
        "share_of_output_drafted": accepted / speculative.num_tokens,
    }


class _EngineRun:
    """One engine's pass over a case. Responses end at EOS, and the time includes prefill."""

    def __init__(self, engine: Engine, assets: TextAssets, case: Case, seed: int) -> None:
        self._engine, self._num_idle_clients = engine, case.num_clients
        self._waiting: deque[NewSequence] = deque()
        self.num_tokens, self._seconds = 0, 0.0
        params = TokenParams(
            max_tokens=case.max_tokens,
            temperature=case.temperature,
            seed=seed,
            stop_token_ids=assets.defaults.eos_token_ids,
        )
        for index, message in enumerate(case.messages):
            prompt = assets.chat.render_prompt([{"role": "user", "content": message}], ChatOptions())
            token_ids = assets.tokenizer.encode(prompt, add_special_tokens=False)
            sequence_id = next(_sequence_ids)
            self._waiting.append(
                NewSequence(sequence_id, token_ids, params, index, cache_salt=str(sequence_id))
            )

    @property
    def is_finished(self) -> bool:
        return not self._waiting and not self._engine.has_work

    @property
    def tokens_per_second(self) -> float:
        return self.num_tokens / self._seconds

    def run_slice(self) -> None:
        start = time.perf_counter()
        for _ in range(_STEPS_PER_SLICE):
            while self._waiting and self._num_idle_clients:
                self._engine.add_sequence(self._waiting.popleft())
                self._num_idle_clients -= 1
            for output in self._engine.step().outputs if self._engine.has_work else ():
                self.num_tokens += len(output.token_ids)
                self._num_idle_clients += output.finish_reason is not None
        self._seconds += time.perf_counter() - start
