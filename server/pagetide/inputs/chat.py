"""Converts a conversation to a prompt, and to the specification of the output that may follow it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from pagetide.config.parsers import TOOL_PARSERS
from pagetide.config.text import TextConfig
from pagetide.errors import InvalidRequestError
from pagetide.inputs.chat_template import ChatTemplate, Message, extract_text
from pagetide.outputs.chat_parser import ChatOutputSpec
from pagetide.outputs.reasoning_parsers import select_reasoning_parser
from pagetide.outputs.reasoning_parsers.base import ReasoningState
from pagetide.outputs.tool_parsers import FALLBACK_TOOL_PARSER, select_tool_parser
from pagetide.protocol.tools import Function, NamedTool, Tool
from pagetide.sampling_params import build_union_validator

MAX_TOOLS = 512


class ChatOptions(BaseModel):
    """Shared by HTTP requests and `LLM.chat`."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool,
        build_union_validator(
            '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
        ),
    ] = "auto"
    parallel_tool_calls: bool = True


class ChatFormat:
    """One model's chat templates, tool parser and reasoning parser."""

    def __init__(self, template: ChatTemplate, tool_template: ChatTemplate, config: TextConfig) -> None:
        self._template, self._tool_template = template, tool_template
        self._allows_auto_tool_choice = config.enable_auto_tool_choice
        self._tool_parser = select_tool_parser(config.tool_call_parser, tool_template.source)
        self._reasoning_parser = select_reasoning_parser(config.reasoning_parser, template.source)

    @property
    def fingerprint_fields(self) -> tuple[object, ...]:
        return self._template.source, self._tool_template.source, self._tool_parser, self._reasoning_parser

    def render_prompt(self, messages: Sequence[Message], options: ChatOptions) -> str:
        variables = options.chat_template_kwargs
        if options.tools:
            variables = variables | {"tools": [tool.model_dump(exclude_none=True) for tool in options.tools]}
        return (self._tool_template if options.tools else self._template).render_messages(
            messages,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            variables=variables,
            tool_parser=self._tool_parser or FALLBACK_TOOL_PARSER,
        )

    def build_output_spec(
        self, messages: Sequence[Message], options: ChatOptions, prompt: str
    ) -> ChatOutputSpec:
        state = ReasoningState.FINISHED
        if self._reasoning_parser:
            state = self._reasoning_parser.get_initial_state(prompt, get_assistant_prefix(messages, options))
        is_named = isinstance(options.tool_choice, NamedTool)
        return ChatOutputSpec(
            reasoning_parser=None if state is ReasoningState.FINISHED else self._reasoning_parser,
            reasoning_state=state,
            tool_parser=self._tool_parser or FALLBACK_TOOL_PARSER,
            functions=self._select_functions(options),
            tool_choice="named" if is_named else "required" if options.tool_choice == "required" else "auto",
            allow_parallel_calls=options.parallel_tool_calls and not is_named,
        )

    def _select_functions(self, options: ChatOptions) -> list[Function]:
        """Return the functions that `tool_choice` allows the model to call."""
        functions = [tool.function for tool in options.tools]
        match options.tool_choice:
            case "none":
                return []
            case NamedTool(function=requested):
                if functions := [function for function in functions if function.name == requested.name]:
                    return functions
                message = f"tool_choice names {requested.name!r:.80}, which is not in tools."
            case "required" if not functions:
                message = 'tool_choice "required" needs tools.'
            case "auto" if functions and not self._allows_auto_tool_choice:
                message = 'tool_choice "auto" is disabled by --no-enable-auto-tool-choice.'
            case "auto" if functions and not self._tool_parser:
                message = (
                    f'tool_choice "auto" needs a chat template that matches a tool parser '
                    f'({", ".join(TOOL_PARSERS)}). Use "required" or name a tool, or start the server with '
                    "--chat-template or --tool-call-parser."
                )
            case _:
                return functions
        raise InvalidRequestError(message, "tool_choice")


def get_assistant_prefix(messages: Sequence[Message], options: ChatOptions) -> str:
    """Return the text that the output continues, which is empty without `continue_final_message`."""
    return extract_text(messages[-1].get("content")) if options.continue_final_message else ""
