import gc
import json
import signal
from functools import partial

import numpy as np
import pytest

from pagetide import LLM, SamplingParams
from pagetide.engine import structured_output
from pagetide.errors import InvalidRequestError, StartupError
from pagetide.inputs import grammar_check
from pagetide.protocol.engine import SequenceOutput
from pagetide.sampling_params import StructuredOutputsParams
from tests.support.servers import MODEL

FRANCE = "The capital of France is"
GREEDY = SamplingParams(temperature=0, max_tokens=1)


@pytest.fixture(scope="module")
def llm():
    return LLM(model=MODEL, max_model_len=64, max_batch_size=4)


def list_texts(results):
    return [output.text for result in results for output in result.outputs]


def test_results_keep_the_order_of_their_prompts(llm, capsys):
    counting = SamplingParams(temperature=0, stop="7", n=2)
    results = llm.generate(["1, 2, 3, 4,", FRANCE], [counting, GREEDY])
    assert [result.prompt for result in results] == ["1, 2, 3, 4,", FRANCE]
    assert list_texts(results) == [" 5, 6, ", " 5, 6, ", " Paris"]
    assert [(output.index, output.finish_reason) for output in results[0].outputs] == [
        (0, "stop"),
        (1, "stop"),
    ]
    assert "3/3" in capsys.readouterr().err


def test_generate_accepts_every_prompt_type(llm, capsys):
    (result,) = llm.generate(FRANCE, GREEDY, use_tqdm=False)
    token_ids = result.prompt_token_ids
    assert list_texts(llm.generate(token_ids, GREEDY, use_tqdm=False)) == [" Paris"]
    assert list_texts(llm.generate(np.array(token_ids), GREEDY, use_tqdm=False)) == [" Paris"]
    prompts = [token_ids, {"prompt_token_ids": token_ids}, {"prompt": FRANCE}]
    assert list_texts(llm.generate(prompts, GREEDY, use_tqdm=False)) == [" Paris"] * 3
    assert llm.generate([], use_tqdm=False) == []
    assert capsys.readouterr().err == ""


def test_output_is_capped_at_the_context_length(llm):
    (result,) = llm.generate([100] * 61, SamplingParams(max_tokens=1000, ignore_eos=True))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (3, "length")


def test_chat_applies_the_template(llm):
    (text,) = list_texts(
        llm.chat(
            [{"role": "user", "content": "What is the capital of France?"}], SamplingParams(temperature=0)
        )
    )
    assert "Paris" in text


def test_generate_returns_logprobs(llm):
    (result,) = llm.generate(FRANCE, SamplingParams(temperature=0, stop=".", logprobs=2, prompt_logprobs=0))
    (output,) = result.outputs
    chosen = [position[token] for token, position in zip(output.token_ids, output.logprobs, strict=True)]
    assert (chosen[0].decoded_token, chosen[0].rank, len(output.logprobs[0])) == (" Paris", 1, 2)
    assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
    assert [position and list(position) for position in result.prompt_logprobs] == [
        None,
        *([token] for token in result.prompt_token_ids[1:]),
    ]


def test_grammar_caches_are_isolated_by_cache_salt(llm):
    def count_misses(cache_salt):
        caches = grammar_check.validate_grammars, structured_output._compile_matcher
        before = [cache.cache_info().misses for cache in caches]
        structured_outputs = StructuredOutputsParams(choice=["4821"])
        llm.generate(FRANCE, SamplingParams(structured_outputs=structured_outputs, cache_salt=cache_salt))
        return [cache.cache_info().misses - count for cache, count in zip(caches, before, strict=True)]

    assert [count_misses(cache_salt) for cache_salt in "aba"] == [[1, 1], [1, 1], [0, 0]]


def test_llm_supports_structured_output_and_tool_calls(llm):
    colors = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["red", "blue"]))
    assert list_texts(llm.generate(FRANCE, colors, priority=[1]))[0] in ("red", "blue")
    tools = [{"type": "function", "function": {"name": "wave"}}]
    params = SamplingParams(temperature=0, max_tokens=30)
    messages = [{"role": "user", "content": "Hi"}]
    (result,) = llm.chat(messages, params, tools=tools, tool_choice="required", parallel_tool_calls=False)
    (call,) = result.outputs[0].tool_calls
    assert (call.name, json.loads(call.arguments), result.outputs[0].finish_reason) == (
        "wave",
        {},
        "tool_calls",
    )


@pytest.mark.parametrize(
    "invalid, message",
    [
        ("", "Prompt 1: .*empty"),
        ([5] * 64, "Prompt 1: .*64"),
        (None, "Prompt 1: .*None"),
        (b"Hi", "Prompt 1: .*b'Hi'"),
    ],
)
def test_invalid_prompt_adds_no_sequence(llm, invalid, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate([FRANCE, invalid])
    assert not llm._engine.has_work


@pytest.mark.parametrize(
    "invalid", ["Hi", {"content": "Hi"}, {"role": "user", "content": ["Hi"]}, {"role": "user", "content": 1}]
)
def test_invalid_message_error_names_its_index(llm, invalid):
    with pytest.raises(InvalidRequestError, match="Prompt 1: A message"):
        llm.chat([[{"role": "user", "content": "Hi"}], [invalid]])


def test_invalid_conversation_and_params_errors_name_their_index(llm):
    with pytest.raises(InvalidRequestError, match="Prompt 1: A conversation"):
        llm.chat([[{"role": "user", "content": "Hi"}], 7])
    with pytest.raises(InvalidRequestError, match="Prompt 1: Expected SamplingParams"):
        llm.generate([FRANCE, FRANCE], [GREEDY, None])


def test_grammar_failure_keeps_the_other_results(llm, caplog):
    params = [GREEDY] * 50
    params[20] = SamplingParams(structured_outputs={"regex": "ab\x04"})
    results = llm.generate([FRANCE] * 50, params)
    failed = results.pop(20)
    assert list_texts(results) == [" Paris"] * 49 and not any(result.error for result in results)
    assert failed.outputs[0].finish_reason == "error" and "The grammar failed" in failed.error
    assert "1 of 50 prompts failed" in caplog.text and "Prompt 20" in caplog.text


def test_error_as_first_output_keeps_the_other_results(llm, monkeypatch):
    step, failed_ids = llm._engine.step, []

    def fail_first_sequence():
        result = step()
        if result.outputs and not failed_ids:
            failed_ids.append(result.outputs[0].id)
            result.outputs[0] = SequenceOutput(failed_ids[0], [], "error", "Non-finite logits")
        return result

    monkeypatch.setattr(llm._engine, "step", fail_first_sequence)
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=1, prompt_logprobs=1, stop="zzz")
    results = llm.chat([[{"role": "user", "content": "Hi"}]] * 3, params)
    outcomes = sorted((len(result.outputs[0].token_ids), result.error) for result in results)
    assert outcomes == [(0, "Non-finite logits"), (2, None), (2, None)]
    assert llm._engine.get_stats().kv_cache_usage == 0


@pytest.mark.parametrize("seed, distinct_count", [(-1, 3), (-2, 1)])
def test_only_seed_minus_one_is_random(llm, seed, distinct_count):
    params = SamplingParams(seed=seed, temperature=2, max_tokens=8, ignore_eos=True)
    assert len({list_texts(llm.generate("Once", params))[0] for _ in range(3)}) == distinct_count


@pytest.mark.parametrize("original, during", [(700, 100_000), (0, 0), (10**6, 10**6)])
def test_gc_threshold_is_raised_only_during_a_call(llm, request, original, during):
    def generate_prompts():
        thresholds.append(gc.get_threshold()[0])
        yield ""

    thresholds = []
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(original)
    with pytest.raises(InvalidRequestError):
        llm.generate(generate_prompts())
    assert (thresholds, gc.get_threshold()[0]) == ([during], original)


def test_ctrl_c_in_a_step_leaves_the_model_usable(llm, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    step, finished_steps = llm._engine.step, []

    def interrupted_step():
        signal.raise_signal(signal.SIGINT)
        finished_steps.append(step())
        return finished_steps[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine, "step", interrupted_step)
        llm.generate([FRANCE] * 6)
    assert len(finished_steps) == 1
    assert llm._engine.get_stats().kv_cache_usage == 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert list_texts(llm.generate(FRANCE, GREEDY)) == [" Paris"]


def test_invalid_argument_error_names_the_argument():
    with pytest.raises(TypeError, match="swap_space"):
        LLM(MODEL, swap_space=4)
    with pytest.raises(StartupError, match="dtype cannot be 'int4'"):
        LLM(MODEL, dtype="int4")
    with pytest.raises(StartupError, match=r"--speculative-config.*'eagle'"):
        LLM(MODEL, speculative_config={"method": "eagle"})
    with pytest.raises(ValueError, match="use_beam_search"):
        SamplingParams(use_beam_search=True)
