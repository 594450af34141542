"""Tool parsers: one module for each tool-call format, registered in config/parsers.py."""

from pkgutil import resolve_name

from pagetide.config.parsers import TOOL_PARSERS
from pagetide.outputs.tool_parsers.base import ToolParser
from pagetide.outputs.tool_parsers.llama3_json import Llama3JsonToolParser

# For forced calls when no format is detected: a grammar can make any model write plain JSON.
FALLBACK_TOOL_PARSER = Llama3JsonToolParser


def select_tool_parser(name: str, template_source: str) -> type[ToolParser] | None:
    """`name` is --tool-call-parser. Return None if it is "auto" and no parser matches the chat template."""
    if name != "auto":
        return resolve_name(TOOL_PARSERS[name])
    parsers = map(resolve_name, TOOL_PARSERS.values())
    return next((parser for parser in parsers if parser.matches_template(template_source)), None)
