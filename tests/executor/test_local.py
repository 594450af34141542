"""Only plain data crosses between the engine and its executor."""

import pickle
import pickletools

from pagetide.config.engine import EngineConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide.engine.core import Engine
from pagetide.executor.local import Executor
from pagetide.protocol.engine import TokenParams
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.engine import create_greedy_params, create_random_prompts, generate


def test_outputs_are_unchanged_if_every_message_is_serialized(tmp_path, monkeypatch):
    write_checkpoint(tmp_path)
    prompts = create_random_prompts(VOCAB_SIZE, 5, 17, 40)
    params = [
        create_greedy_params(20, logit_bias={3: 9.0}),
        TokenParams(max_tokens=20, seed=1, repetition_penalty=1.3),
        create_greedy_params(5, logprobs=2, prompt_logprobs=1),
    ]

    def generate_results():
        config = EngineConfig(
            model=str(tmp_path), dtype="float32", speculative_config=SpeculativeConfig(method="ngram")
        )
        engine = Engine(config)
        engine.overlaps_steps = True
        return [
            (each.token_ids, len(each.prompt_logprobs or ())) for each in generate(engine, prompts, params)
        ]

    expected, modules = generate_results(), set()

    def copy_message(message):
        data = pickle.dumps(message)
        modules.update(arg for _, arg, _ in pickletools.genops(data) if str(arg).startswith("pagetide"))
        return pickle.loads(data)

    execute_model, sample_tokens = Executor.execute_model, Executor.sample_tokens

    def sample_copied_input(executor, sampling):
        wait_for_output = sample_tokens(executor, copy_message(sampling))
        return lambda: copy_message(wait_for_output())

    monkeypatch.setattr(
        Executor, "execute_model", lambda self, batch: execute_model(self, copy_message(batch))
    )
    monkeypatch.setattr(Executor, "sample_tokens", sample_copied_input)
    assert generate_results() == expected
    assert modules == {"pagetide.protocol.engine", "pagetide.protocol.executor"}
