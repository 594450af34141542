"""Grammars, on a random model that has a original tokenizer's vocabulary."""

import json
import re
import threading
from dataclasses import replace

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, normalizers

from pagetide.config.engine import EngineConfig
from pagetide.engine import structured_output
from pagetide.engine.core import Engine
from pagetide.models.hub import locate_model
from pagetide.protocol.engine import StructuredOutput, TokenParams
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import collect_outputs, generate, get_token_ids, run_until_idle, submit_prompt
from tests.support.servers import MODEL

END = 2
PROMPT = list(range(100, 132))  # ends on a block boundary
DATE = r"\d{4}-\d\d-\d\d"


@pytest.fixture(scope="module")
def tokenizer_file():
    return str(locate_model(MODEL, weights=False) / "tokenizer.json")


@pytest.fixture(scope="module")
def normalizing_file(tokenizer_file, tmp_path_factory):
    """Like Qwen's."""
    tokenizer, path = Tokenizer.from_file(tokenizer_file), tmp_path_factory.mktemp("nfc") / "tokenizer.json"
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(path))
    return str(path)


@pytest.fixture(scope="module")
def decode(tokenizer_file):
    return Tokenizer.from_file(tokenizer_file).decode


@pytest.fixture(scope="module", params=[False, True], ids=["sequential", "overlapped"])
def engine(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_checkpoint(directory, vocab_size=49_152 + 7, tie_word_embeddings=True)  # some ids have no token
    engine = Engine(EngineConfig(model=str(directory), dtype="float32"))
    engine.overlaps_steps = request.param
    return engine


@pytest.fixture
def create_params(tokenizer_file):
    def create_params(grammar, **more):
        settings = {"max_tokens": 100, "seed": 1, "stop_token_ids": frozenset([END])} | more
        return TokenParams(structured_output=StructuredOutput(grammar, tokenizer_file, (END,)), **settings)

    return create_params


def test_each_sequence_follows_its_own_grammar_or_none(engine, create_params, decode):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    compact = LLMatcher.grammar_from_json_schema(schema | {"type": "object"}, {"whitespace_flexible": False})
    unconstrained_params = TokenParams(max_tokens=20, seed=1)
    all_params = [
        create_params(LLMatcher.grammar_from_regex(DATE)),
        unconstrained_params,
        create_params(compact),
    ]
    date, unconstrained, document = generate(engine, [PROMPT] * 3, all_params)
    assert re.fullmatch(DATE, decode(date.token_ids))
    assert json.loads(decode(document.token_ids)) in ({"ok": True}, {"ok": False})
    assert (date.finish_reason, document.finish_reason) == ("stop", "stop")
    assert [unconstrained.token_ids] == get_token_ids(generate(engine, [PROMPT], unconstrained_params))


@pytest.mark.parametrize("longer", [{"min_tokens": 30}, {"stop_token_ids": frozenset(), "max_tokens": 30}])
def test_output_never_extends_past_the_grammar(engine, create_params, decode, longer):
    (output,) = generate(engine, [PROMPT], create_params(LLMatcher.grammar_from_regex(DATE), **longer))
    assert re.fullmatch(DATE, decode(output.token_ids))
    assert output.error is None


@pytest.mark.parametrize("text", ["<|im_end|>", "a<filename>b c", "cafe\u0301 \u212b!"])
def test_forced_text_is_not_normalized_by_the_tokenizer(
    engine, create_params, decode, normalizing_file, text
):
    grammar_spec = StructuredOutput(f"start: {json.dumps(text)}", normalizing_file, (END,))
    (output,) = generate(engine, [PROMPT], replace(create_params(""), structured_output=grammar_spec))
    assert (decode(output.token_ids), output.finish_reason) == (text, "stop")


def test_grammar_error_fails_only_its_sequence(engine, create_params):
    bad, good = generate(engine, [PROMPT] * 2, [create_params("start: missing"), TokenParams(max_tokens=5)])
    assert (bad.finish_reason, bad.token_ids) == ("error", [])
    assert "missing" in bad.error
    assert len(good.token_ids) == 5
    assert engine.get_stats().kv_cache_usage == 0


@pytest.mark.parametrize("method", ["compile_grammar", "accept_tokens"])
def test_slow_grammar_delays_no_other_sequence_and_changes_no_output(
    engine, create_params, monkeypatch, method
):
    params = create_params(LLMatcher.grammar_from_regex(DATE), logprobs=0)
    (expected,) = generate(engine, [PROMPT], params)

    released, original = threading.Event(), getattr(structured_output.GrammarState, method)
    monkeypatch.setattr(
        structured_output.GrammarState, method, lambda *args: released.wait(60) and original(*args)
    )
    slow, plain = (
        submit_prompt(engine, PROMPT, params),
        submit_prompt(engine, PROMPT, replace(params, structured_output=None)),
    )
    results = {}
    while plain not in results or not results[plain].finish_reason:
        collect_outputs(engine.step(), results)
    assert slow not in results or len(results[slow].token_ids) == 1
    released.set()
    resumed = run_until_idle(engine, results)[slow]
    assert resumed.token_ids == expected.token_ids
    assert [s.logprob for s in resumed.logprobs] == pytest.approx(
        [s.logprob for s in expected.logprobs], abs=1e-4
    )
