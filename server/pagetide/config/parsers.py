"""The registries of tool parsers and reasoning parsers, keyed by vLLM's names.

Values are import paths, so that `--help` and the operator can list the names without importing a parser.
`auto` selects the first entry that matches the chat template.
"""

from typing import Literal

TOOL_PARSERS = {
    "hermes": "pagetide.outputs.tool_parsers.hermes:HermesToolParser",
    "llama3_json": "pagetide.outputs.tool_parsers.llama3_json:Llama3JsonToolParser",
}
REASONING_PARSERS = {
    "qwen3": "pagetide.outputs.reasoning_parsers.think_tags:ThinkTagParser",
    "deepseek_r1": "pagetide.outputs.reasoning_parsers.think_tags:ThinkTagParser",
}

ToolParserName = Literal["auto", *TOOL_PARSERS]  # type: ignore[valid-type]
ReasoningParserName = Literal["auto", *REASONING_PARSERS, "none"]  # type: ignore[valid-type]
