"""Which outputs the grammar of a chat request accepts."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from pagetide.inputs.grammar import Grammar
from pagetide.outputs.reasoning_parsers.base import ReasoningState
from pagetide.sampling_params import StructuredOutputsParams
from tests.support.chat_specs import BARE_CALL, CALL, LLAMA, build_spec


@pytest.fixture(scope="module")
def vocabulary(chat_tokenizer):
    return chat_tokenizer, LLTokenizer(chat_tokenizer.path.read_text(), eos_token=2)


@pytest.mark.parametrize(
    "spec, schema, allowed, forbidden",
    [
        (
            build_spec(tool_choice="required"),
            None,
            [CALL, f"{CALL}\n{CALL}", f"<think>a\n</think>\n\n{CALL}"],
            ["", "No", CALL.replace('"f"', '"g"')],
        ),
        (
            build_spec(tool_choice="named", parallel=False),
            None,
            [CALL],
            [f"{CALL}\n{CALL}", CALL.replace("{}", '{"a": 1}')],
        ),
        (build_spec(LLAMA, "required"), None, [BARE_CALL, f"{BARE_CALL}; {BARE_CALL}"], ["{}"]),
        (
            build_spec(strict=True),
            None,
            ["No", f"So {CALL}", "<b>", f"<think>a</think>\n\n{CALL}"],
            ["<tool_call>x"],
        ),
        (build_spec(LLAMA, strict=True), None, ["No", BARE_CALL], ['{"name": "f", "parameters": {"a": 1}}']),
        (build_spec(LLAMA), {"type": "object"}, ['{"a": 1}', '{"name":"Ada"}', BARE_CALL], ["No"]),
        (
            build_spec(state=ReasoningState.IN_PROGRESS),
            {"type": "integer"},
            ["a</think>1", f"</think>\n{CALL}"],
            ["1", "</think>a"],
        ),
        (build_spec(state=ReasoningState.FINISHED), {"type": "integer"}, ["1"], ["<think></think>1"]),
    ],
)
def test_grammar_allows_only_the_specified_output(vocabulary, spec, schema, allowed, forbidden):
    tokenizer, ll_tokenizer = vocabulary
    grammar = Grammar(tokenizer.tag_ids)
    content_rule = schema and grammar.match_structured_output(StructuredOutputsParams(json=schema), "field")
    start = LLMatcher(
        ll_tokenizer, grammar.finalize_grammar(spec.build_rule(grammar, content_rule)), log_level=0
    )

    def is_allowed(text):
        matcher = start.deep_copy()
        return (
            matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False))
            and matcher.is_accepting()
        )

    assert list(filter(is_allowed, allowed + forbidden)) == allowed
