"""The examples in the README, the docs and `--help` work, and their links resolve."""

import json
import re
import shlex
import subprocess

import pytest

from pagetide import cli
from pagetide_operator.simulator.inputs import Profile
from tests.support.manual import PAGES, ROOT, find_code_blocks, find_commands, find_yaml_examples
from tests.support.servers import run_server

DEFAULT_ADDRESS = re.compile(r"(http://)?(localhost|127\.0\.0\.1):8000")


@pytest.fixture(scope="module")
def server():
    with run_server() as server:
        yield server


@pytest.mark.parametrize(
    "page",
    sorted(page for page, text in PAGES.items() if find_code_blocks(text, "python")),
    ids=lambda page: page.name,
)
def test_python_examples_run(page, server, capsys):
    exec(DEFAULT_ADDRESS.sub(server.url, "".join(find_code_blocks(PAGES[page], "python"))), {})
    assert capsys.readouterr().out.strip()


def test_curl_examples_succeed(server):
    for arguments in find_commands("curl"):
        local_arguments = [DEFAULT_ADDRESS.sub(server.url, argument) for argument in arguments]
        assert local_arguments != arguments
        response = subprocess.check_output(["curl", "--silent", "--fail", "--noproxy", "*", *local_arguments])
        assert json.loads(response)["choices"][0]["message"]["content"]


def test_pagetide_commands_parse():
    from_help = [[name, *shlex.split(command.example)] for name, command in cli.COMMANDS.items()]
    for arguments in find_commands("pagetide") + from_help:
        assert cli.parse_arguments(arguments).run.__module__ == cli.COMMANDS[arguments[0]].module


def test_profiles_are_valid():
    for example in find_yaml_examples("profile"):
        Profile.model_validate(example, extra="forbid")


def test_make_targets_exist():
    targets = {target for text in PAGES.values() for target in re.findall(r"(?m)(?:^|`)make ([-a-z]+)", text)}
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("*.mk")])
    assert "test" in targets and targets <= set(re.findall(r"(?m)^([-a-z]+):", rules))


def list_anchors(text):
    headings = re.findall(r"(?m)^#+ (.*)", text)
    return {re.sub(r"[^-\w ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in list_anchors(PAGES[target])):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
