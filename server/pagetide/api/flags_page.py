"""Writes docs/flags.md from the options' definitions."""

from pagetide.api.command import FLAG_GROUPS
from pagetide.config.options import markdown_table
from pagetide.config.router import RouterConfig

_INTRODUCTION = """\
<!-- Made by: python -m pagetide.api.flags_page > docs/flags.md -->
# Flags

These are the flags of `pagetide serve MODEL`. `LLM(...)` takes all but the server's, with underscores.
Whole numbers take `8k` (8,000) or `8K` (8,192), and likewise `m`, `M`, `g` and `G`. One whose default is
worked out at start-up also takes `auto`.
"""
_ROUTER = """\
## Router

These are the flags of [`pagetide route`](router.md).
"""


def render() -> str:
    sections = [f"## {title}\n\n{markdown_table(config)}\n" for title, config in FLAG_GROUPS.items()]
    return "\n".join([_INTRODUCTION, *sections, f"{_ROUTER}\n{markdown_table(RouterConfig)}\n"])


if __name__ == "__main__":
    print(render(), end="")
