"""Parsing of reasoning, tool calls and stop strings, under any chunking."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagetide.outputs.chat_parser import ChatOutputParser
from pagetide.outputs.events import ToolCallStart, fold_events, merge_events
from pagetide.outputs.reasoning_parsers.base import ReasoningState
from pagetide.outputs.reasoning_parsers.think_tags import ThinkTagParser
from tests.support.chat_specs import BARE_CALL, CALL, HERMES, LLAMA, build_spec

pytestmark = pytest.mark.unit
deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=300)

FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", CALL, BARE_CALL),
    *('{"name": "f"', ', "arguments": ', ', "parameters": {', '"a": "'),
    *'{}[]"\\;,<é \n',
]


def parse_events(chunks, spec, stops=(), *, include_stop=False, is_truncated=False):
    """Return the merged events, without the random call ids, and the finish reason."""
    parser, events = ChatOutputParser(spec, stops, include_stop=include_stop), []
    for count, chunk in enumerate(chunks, 1):
        is_last = count == len(chunks)
        events += parser.parse_text(chunk, is_last=is_last, is_truncated=is_last and is_truncated)
    call_count = 0
    for event in events:
        if type(event) is ToolCallStart:
            assert event.id and event.call_index == call_count
            event.id, call_count = "", call_count + 1
        else:
            assert event.text and getattr(event, "call_index", call_count - 1) == call_count - 1
    reason = "length" if is_truncated and not parser.matched_stop else "stop"
    return merge_events(events), parser.resolve_finish_reason(reason)


def parse_output(*arguments, **options):
    events, reason = parse_events(*arguments, **options)
    folded = fold_events(events)
    return folded.reasoning, folded.text, [(call.name, call.arguments) for call in folded.tool_calls], reason


@pytest.mark.parametrize(
    "tool_parser, text, content, calls, reason",
    [
        (HERMES, f"Wait.\n{CALL}\n{CALL}\n", "Wait.", [("f", "{}")] * 2, "tool_calls"),
        (HERMES, f"a {CALL} b", "a b", [("f", "{}")], "tool_calls"),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")], "tool_calls"),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "g"}', "", [("g", '{"a": 1}')], "tool_calls"),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "b', "", [("f", '{"a": "b')], "length"),
        (HERMES, "See <tool_call> tags \n", None, [], "stop"),
        (HERMES, "<tool_call>{oops}</tool_call>", "{oops}", [], "stop"),
        (HERMES, "So:\n<tool_call>\nf(1)\n</tool_call>", "So:\nf(1)", [], "stop"),
        (HERMES, "So:\n<tool_call>\n", "So:", [], "stop"),
        (HERMES, r'<tool_call>{"name": "\ud800"}', r'{"name": "\ud800"}', [], "stop"),
        (LLAMA, f"Wait. <|python_tag|>{BARE_CALL};", "Wait.", [("f", "{}")], "tool_calls"),
        (LLAMA, f"[{BARE_CALL}, {BARE_CALL}]", "", [("f", "{}")] * 2, "tool_calls"),
        (LLAMA, f"{BARE_CALL}\n<|python_tag|>{BARE_CALL}", "", [("f", "{}")] * 2, "tool_calls"),
        (LLAMA, "<|python_tag|>print(1)", "print(1)", [], "stop"),
        (LLAMA, '[{"a": 1}, 2]', None, [], "stop"),
        (LLAMA, f"<|python_tag|>{BARE_CALL}; {BARE_CALL}", "", [("f", "{}")] * 2, "tool_calls"),
        (LLAMA, '{"type": "function", "name": "f", "parameters": {}}', "", [("f", "{}")], "tool_calls"),
        (LLAMA, ' {"name": "Ada", "parameters": {}} ', None, [], "stop"),
        (LLAMA, f"Write {BARE_CALL}", None, [], "stop"),
    ],
)
def test_parse_separates_calls_from_content(tool_parser, text, content, calls, reason):
    expected = ("", text if content is None else content, calls, reason)
    assert (
        parse_output([text], build_spec(tool_parser))
        == parse_output(text, build_spec(tool_parser))
        == expected
    )


@pytest.mark.parametrize(
    "text, arguments",
    [
        ('<tool_call> {"name":"f","parameters":{"a":1}} </tool_call>', [{"a": 1}]),
        ('<tool_call>{"name": "f", "arguments": {"a": 1}}', [{"a": 1}]),
        ('<tool_call>{"name": "f", "arguments": {"a": 1}}\n</tool_', [{"a": 1}]),
        (r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call>', [{"a": 1}]),
        ('<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>', [{"a": "</tool_call>"}]),
        ('<tool_call>{"name": "f", "arguments": {"a": "b\nc"}}</tool_call>', [{"a": "b\nc"}]),
        ('<tool_call>{"name": "f", "arguments": {"a": 1}}}\n</tool_call>', [{"a": 1}]),
        (f'<tool_call>{{"name": "f", "arguments": {{"a": 1}}\n</tool_call>\n{CALL}', [{"a": 1}, {}]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"</tool_call>', [{"a": 1}]),
        ('<tool_call>{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}', [{"a": 1}]),
        (f"<tool_call>\n{BARE_CALL}\n{BARE_CALL}\n</tool_call>", [{}, {}]),
        (f"<tool_call>[{BARE_CALL}, {BARE_CALL}]</tool_call>", [{}, {}]),
        (f"<tool_call>{BARE_CALL}<tool_call>{BARE_CALL}", [{}, {}]),
        (f"<tool_call>\n{CALL}\n</tool_call>", [{}]),
    ],
)
def test_parse_accepts_irregular_calls(text, arguments):
    for chunks in [text], text:
        _, content, calls, reason = parse_output(chunks, build_spec())
        assert (content, reason) == ("", "tool_calls")
        assert [(name, json.loads(value)) for name, value in calls] == [
            ("f", expected) for expected in arguments
        ]


@pytest.mark.parametrize(
    "tool_parser, text", [(HERMES, f"{CALL}\n{CALL}"), (LLAMA, f"{BARE_CALL}; {BARE_CALL}")]
)
def test_truncated_forced_call_leaks_no_markup(tool_parser, text):
    for length in range(1, len(text)):
        _, content, _, reason = parse_output(
            text[:length], build_spec(tool_parser, "required"), is_truncated=True
        )
        assert (content, reason) == ("", "length")


@pytest.mark.parametrize(
    "text, reasoning, content, call_count",
    [
        (f"So.\n{CALL}", "So.\n", "", 1),
        (f"So. {CALL}\n{CALL}\n", "So. ", "", 2),
        (f"So. <tool_call>{BARE_CALL}", "So. ", "", 1),
        (f"Maybe {CALL}, or no: {CALL}", f"Maybe {CALL}, or no: ", "", 1),
        (f"Use <tool_call> tags. {CALL}", "Use <tool_call> tags. ", "", 1),
        (f"Maybe {CALL} No.", f"Maybe {CALL} No.", "", 0),
        (f"Maybe {CALL}\n</think>\n\nNo.", f"Maybe {CALL}\n", "No.", 0),
        (f"Maybe {CALL}</think>", f"Maybe {CALL}", "", 0),
        (f"Maybe {CALL[:-15]}", f"Maybe {CALL[:-15]}", "", 0),
    ],
)
def test_call_in_reasoning_is_made_only_if_it_ends_the_output(text, reasoning, content, call_count):
    expected = (reasoning, content, [("f", "{}")] * call_count, "tool_calls" if call_count else "stop")
    assert (
        parse_output([f"<think>{text}"], build_spec())
        == parse_output(text, build_spec(state=ReasoningState.IN_PROGRESS))
        == expected
    )


def test_call_in_truncated_reasoning_is_not_made():
    assert parse_output(f"<think>Maybe {CALL}", build_spec(), is_truncated=True) == (
        f"Maybe {CALL}",
        "",
        [],
        "length",
    )


@pytest.mark.parametrize(
    "stop, text, expected",
    [
        ("Second", "<think>Second</think>First. Second.", ("Second", "First. ", [], "stop")),
        ("\n", "<think>\na\n</think>\n\nb\nc", ("\na\n", "b", [], "stop")),
        ("think", "<think>a</think>I think", ("a", "I ", [], "stop")),
        (">b", "<think>a</think>b", ("a", "b", [], "stop")),
        ("</think>", f"<think>{CALL}</think>b", (CALL, "", [], "stop")),
        ("\n", f"{CALL}\n{CALL}", ("", "", [("f", "{}")] * 2, "tool_calls")),
        ("<", f"{CALL}a<b", ("", "a", [("f", "{}")], "tool_calls")),
        ("name", CALL, ("", "", [("f", "{}")], "tool_calls")),
        ("}!", f"{CALL}!", ("", "!", [("f", "{}")], "tool_calls")),
        (
            "</tool_call>",
            f"<think>{CALL}?</think>{CALL}{CALL}",
            (f"{CALL}?", "", [("f", "{}")], "tool_calls"),
        ),
        ("b", CALL.replace("{}", '{"ab": 1}'), ("", "", [("f", '{"a')], "length")),
    ],
)
def test_stop_strings_match_content_and_arguments(stop, text, expected):
    assert parse_output([text], build_spec(), [stop]) == parse_output(text, build_spec(), [stop]) == expected


def test_parse_keeps_only_the_first_call_without_parallel_calls():
    assert parse_output([CALL + CALL], build_spec(parallel=False))[2] == [("f", "{}")]


@pytest.mark.parametrize(
    "prompt, prefix, text, reasoning, content",
    [
        ("Hi", "", f"<think>{CALL}?</think>\n\nNo", f"{CALL}?", "No"),
        ("Hi", "", "A <think> tag", "", "A <think> tag"),
        ("Hi", "", "<thin", "", "<thin"),
        ("What is <think>?", "", "A tag", "", "A tag"),
        ("Hi<think>\n", "", "Hm</think>Yes", "Hm", "Yes"),
        ("Hi<think>\n", "", "<think>Hm</think>\n</think>\nYes", "Hm", "Yes"),
        ("Hi", "", "\n</think>\n\nYes", "", "Yes"),
        ("Hi<think>\n", "", "Hm</thi", "Hm</thi", ""),
        ("Hi<think></think>\n\n", "", "<think>", "", "<think>"),
        ("Hi<think>So", "<think>So", " hm</think>Yes", " hm", "Yes"),
    ],
)
def test_parse_separates_reasoning_from_content(prompt, prefix, text, reasoning, content):
    assert parse_output(text, build_spec(state=ThinkTagParser.get_initial_state(prompt, prefix))) == (
        reasoning,
        content,
        [],
        "stop",
    )


@deterministic
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    st.sampled_from([HERMES, LLAMA]),
    st.data(),
)
def test_events_do_not_depend_on_chunk_boundaries(text, tool_parser, data):
    spec = build_spec(
        tool_parser, state=data.draw(st.sampled_from(ReasoningState)), parallel=data.draw(st.booleans())
    )
    boundaries = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    chunks = [text[start:end] for start, end in zip([0, *boundaries], [*boundaries, len(text)], strict=True)]
    stops = data.draw(st.lists(st.sampled_from(["\n", "<", "é", '": "', "} "]), max_size=2))
    options = {
        "stops": stops,
        "include_stop": data.draw(st.booleans()),
        "is_truncated": data.draw(st.booleans()),
    }
    expected = parse_events([text], spec, **options)
    assert parse_events(chunks, spec, **options) == parse_events([*text, ""], spec, **options) == expected
    folded = fold_events(expected[0])
    if not folded.tool_calls and ">" not in text and not stops and not spec.reasoning_parser:
        assert folded.text == text


@deterministic
@given(
    st.recursive(
        st.sampled_from(FRAGMENTS),
        lambda inner: st.dictionaries(st.sampled_from(FRAGMENTS), inner),
        max_leaves=4,
    )
)
def test_parse_preserves_arguments_verbatim(value):
    arguments = json.dumps({"a": value})
    assert parse_output(CALL.replace("{}", arguments), build_spec()) == (
        "",
        "",
        [("f", arguments)],
        "tool_calls",
    )
