"""The examples in the README and the docs, for the tests that run them."""

import re
import shlex
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def find_code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def find_commands(program):
    """Return the arguments of each invocation of `program` in a shell block."""
    scripts = "".join(block for text in PAGES.values() for block in find_code_blocks(text, "sh"))
    lines = re.findall(rf"^{program} (.*?)(?: &)?$", scripts.replace("\\\n", ""), re.MULTILINE)
    assert lines
    return [shlex.split(line, comments=True) for line in lines]


def find_yaml_examples(kind):
    """`kind` is `service`, `profile`, or `values` for all other examples, which are Helm values."""

    def get_kind(example):
        return "service" if "spec" in example else "profile" if "perStep" in example else "values"

    examples = [yaml.safe_load(block) for text in PAGES.values() for block in find_code_blocks(text, "yaml")]
    found = [example for example in examples if get_kind(example) == kind]
    assert found
    return found
