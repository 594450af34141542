from unittest.mock import ANY

import pytest

from pagetide import SamplingParams
from pagetide.outputs.events import ContentText, ReasoningText, ToolCallArguments, ToolCallStart, fold_events
from pagetide.outputs.processor import Choice
from pagetide.protocol.engine import NewSequence, SequenceOutput, TokenParams
from tests.support.chat_specs import CALL, build_spec


@pytest.mark.parametrize("tokens_per_step", [1, 2, 10])
@pytest.mark.parametrize(
    "stop, min_tokens, text, count, reason",
    [
        ("wo th", 0, "one t", 3, "stop"),
        ("two!", 0, "one two three two", 4, "length"),
        ("two", 2, "one two three ", 4, "stop"),
        ("two th", 2, "one ", 3, "stop"),
    ],
)
def test_output_does_not_depend_on_tokens_per_step(
    tokenizer, tokens_per_step, stop, min_tokens, text, count, reason
):
    token_ids = tokenizer.encode("one two three two", add_special_tokens=False)
    sequence = NewSequence(0, [1], TokenParams(max_tokens=4, min_tokens=min_tokens))
    choice = Choice(0, sequence, SamplingParams(stop=stop), tokenizer)
    outputs = []
    for start in range(0, 4, tokens_per_step):
        end = start + tokens_per_step
        if not choice.finish_reason:
            outputs.append(SequenceOutput(0, token_ids[start:end], "length" if end >= 4 else None))
            choice.add_output(outputs[-1])
    delta = choice.take_delta()
    assert (fold_events(delta.events).text, delta.token_ids, delta.finish_reason) == (
        text,
        token_ids[:count],
        reason,
    )
    assert choice.take_delta().events == []
    assert sum(len(output.token_ids) for output in outputs) == count


def run_choice(tokenizer, text, params, *, is_streamed):
    """Return the choice that has received `text` token by token, and its deltas."""
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    sequence = NewSequence(0, [1], TokenParams(max_tokens=len(token_ids), min_tokens=params.min_tokens))
    choice, deltas = Choice(0, sequence, params, tokenizer, build_spec()), []
    for count, token_id in enumerate(token_ids, 1):
        choice.add_output(SequenceOutput(0, [token_id], "length" if count == len(token_ids) else None))
        if is_streamed or choice.finish_reason:
            deltas.append(choice.take_delta())
        if choice.finish_reason:
            break
    return choice, deltas


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    "fields, text, reasoning, content, is_stopped",
    [
        ({"stop": "Second"}, "<think>Second</think>First. Second. Third", "Second", "First. ", True),
        ({"stop": "Second"}, "<think>Second</think>Sec", "Second", "Sec", False),
        ({"stop": "B", "include_stop_str_in_output": True}, "<think>B</think>A B C", "B", "A B", True),
        ({"stop": "B", "min_tokens": 3}, "A B C D B E", "", "A B C D ", True),
        ({"stop": "<|im_start|>"}, "<think>a<|im_start|>b</think>c<|im_start|>d", "ab", "c", True),
        ({"stop": "<|im_start|>user"}, "a<|im_start|>b<|im_start|>user c", "", "ab", True),
    ],
)
def test_stop_strings_skip_reasoning(
    chat_tokenizer, is_streamed, fields, text, reasoning, content, is_stopped
):
    choice, deltas = run_choice(chat_tokenizer, text, SamplingParams(**fields), is_streamed=is_streamed)
    assert "".join(fold_events(delta.events).reasoning for delta in deltas) == reasoning
    assert "".join(fold_events(delta.events).text for delta in deltas) == content
    expected = ("stop", fields["stop"]) if is_stopped else ("length", None)
    assert (deltas[-1].finish_reason, choice.stop_reason) == expected


def test_call_parsed_token_by_token_is_merged_in_one_delta(chat_tokenizer):
    text = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call> and more'
    _, (delta,) = run_choice(chat_tokenizer, text, SamplingParams(stop=["\n", " and"]), is_streamed=False)
    assert [(call.name, call.arguments) for call in fold_events(delta.events).tool_calls] == [
        ("f", '{"a": 1}')
    ]
    assert (fold_events(delta.events).text, delta.finish_reason) == ("", "tool_calls")


@pytest.mark.parametrize("stop", [[], ["never"], ["<|im_start|>never"]])
def test_delta_has_events_in_generation_order(chat_tokenizer, stop):
    text = f"<think>Hm</think>Fir<|im_start|>st {CALL} then {CALL}<|im_start|>{CALL} done"
    _, (delta,) = run_choice(chat_tokenizer, text, SamplingParams(stop=stop), is_streamed=False)
    calls = [[ToolCallStart(index, ANY, "f"), ToolCallArguments("{}", index)] for index in range(3)]
    assert delta.events == [
        ReasoningText("Hm"),
        ContentText("First"),
        *calls[0],
        ContentText(" then"),
        *calls[1],
        *calls[2],
        ContentText(" done"),
    ]
