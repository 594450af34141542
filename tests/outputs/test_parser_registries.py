import pytest

from pagetide.config import options
from pagetide.config.parsers import REASONING_PARSERS, TOOL_PARSERS
from pagetide.config.text import TextConfig
from pagetide.inputs.chat import ChatFormat, ChatOptions
from pagetide.inputs.chat_template import ChatTemplate
from pagetide.outputs.chat_parser import ChatOutputParser
from pagetide.outputs.events import ContentText, fold_events
from pagetide.outputs.reasoning_parsers import select_reasoning_parser
from pagetide.outputs.reasoning_parsers.base import ReasoningParser
from pagetide.outputs.reasoning_parsers.think_tags import ThinkTagParser
from pagetide.outputs.tool_parsers import select_tool_parser
from pagetide.protocol.tools import Function
from tests.support.chat_specs import HERMES, LLAMA

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    "template, expected",
    [
        ("tools <tool_call>", HERMES),
        ("tools ipython", LLAMA),
        ("tools <tool_call> ipython", HERMES),
        ("tools [TOOL_CALLS]", None),
        ("tools <tool_call><function=", None),
        ("", None),
    ],
)
def test_tool_parser_is_detected_from_the_template(template, expected):
    assert select_tool_parser("auto", template) is expected


@pytest.mark.parametrize(
    "name, template, expected",
    [("auto", "</think>", ThinkTagParser), ("auto", "", None), ("none", "<think>", None)],
)
def test_reasoning_parser_is_detected_unless_disabled(name, template, expected):
    assert select_reasoning_parser(name, template) is expected


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_registered_tool_parser_parses_the_calls_that_it_renders(name):
    config = options.build_config(TextConfig, {"tool_call_parser": name})
    parser_class = select_tool_parser(config.tool_call_parser, "")
    text = parser_class.render_calls([{"name": "f", "arguments": {"a": "é"}}] * 2)
    folded = fold_events(parser_class([Function(name="f")]).parse_text(text, is_last=True))
    assert [(call.name, call.arguments) for call in folded.tool_calls] == [("f", '{"a": "é"}')] * 2
    assert folded.text == ""


@pytest.mark.parametrize("name", REASONING_PARSERS)
def test_registered_reasoning_parser_is_a_flag_choice(name):
    config = options.build_config(TextConfig, {"reasoning_parser": name})
    assert issubclass(select_reasoning_parser(config.reasoning_parser, ""), ReasoningParser)


class CallTagToolParser(HERMES):
    start_tag, terminator = tags = "<call>", "</call>"


def test_new_tool_parser_needs_only_a_registry_entry(monkeypatch):
    monkeypatch.setitem(TOOL_PARSERS, "call_tag", f"{__name__}:CallTagToolParser")
    template = ChatTemplate("{# tools <call> #}", {})
    chat_options = ChatOptions(tools=[{"function": {"name": "f"}}])
    spec = ChatFormat(template, template, TextConfig()).build_output_spec([], chat_options, "")
    events = ChatOutputParser(spec).parse_text('So. <call>{"name": "f"}</call>', is_last=True)
    assert (events[0], events[1].name) == (ContentText("So."), "f")
