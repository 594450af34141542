"""Output specifications and tool calls for the parser and grammar tests."""

from pagetide.outputs.chat_parser import ChatOutputSpec
from pagetide.outputs.reasoning_parsers.base import ReasoningState
from pagetide.outputs.reasoning_parsers.think_tags import ThinkTagParser
from pagetide.outputs.tool_parsers.hermes import HermesToolParser
from pagetide.outputs.tool_parsers.llama3_json import Llama3JsonToolParser
from pagetide.protocol.tools import Function

HERMES, LLAMA = HermesToolParser, Llama3JsonToolParser
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
BARE_CALL = '{"name": "f", "parameters": {}}'


def build_spec(
    tool_parser=HERMES, tool_choice="auto", state=ReasoningState.NOT_STARTED, parallel=True, strict=None
):
    return ChatOutputSpec(
        reasoning_parser=None if state is ReasoningState.FINISHED else ThinkTagParser,
        reasoning_state=state,
        tool_parser=tool_parser,
        functions=[Function(name="f", strict=strict)],
        tool_choice=tool_choice,
        allow_parallel_calls=parallel,
    )
