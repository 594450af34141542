"""Reasoning parsers: one module for each reasoning format, registered in config/parsers.py."""

from pkgutil import resolve_name

from pagetide.config.parsers import REASONING_PARSERS
from pagetide.outputs.reasoning_parsers.base import ReasoningParser


def select_reasoning_parser(name: str, template_source: str) -> type[ReasoningParser] | None:
    """`name` is --reasoning-parser. Return None for "none", or if "auto" matches no parser."""
    if name != "auto":
        return None if name == "none" else resolve_name(REASONING_PARSERS[name])
    parsers = map(resolve_name, REASONING_PARSERS.values())
    return next((parser for parser in parsers if parser.matches_template(template_source)), None)
