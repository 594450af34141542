"""The options for input and output processing, shared by `pagetide serve` and `LLM`."""

from dataclasses import dataclass

from pagetide.config.options import option
from pagetide.config.parsers import ReasoningParserName, ToolParserName


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    tokenizer: str | None = option(None, "Hub id or directory with tokenizer.json. Default: the model's")
    chat_template: str | None = option(None, "Jinja file, or an inline template. Default: the tokenizer's")
    generation_config: str = option(
        "auto",
        "Source of sampling defaults: auto is the model's generation_config.json, "
        "vllm is neutral values, and any other value is a directory with that file",
    )
    max_logprobs: int = option(20, "Maximum number of top logprobs per token", at_least=0)
    enable_auto_tool_choice: bool = option(True, 'Allow `tool_choice` "auto"')
    tool_call_parser: ToolParserName = option(  # noqa: RUF009
        "auto", "Format of the model's tool calls. auto detects it from the chat template"
    )
    reasoning_parser: ReasoningParserName = option(  # noqa: RUF009
        "auto",
        "Format of the model's reasoning, which is returned separately from content. "
        "auto detects it from the chat template",
    )
