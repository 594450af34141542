"""The server's and the operator's sides of commit pinning, over loopback."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from pagetide.http.listener import Listener
from pagetide.models.pinning import get_pinned_revision
from pagetide_operator.controllers.llmservice import commit_pinning

KEY, PROPOSED, PINNED = "org/model@main", "a" * 40, "b" * 40


@pytest.fixture(params=["127.0.0.1", "::1"])
def pod_ip(request):
    return request.param


@pytest.fixture
def listener(pod_ip):
    with Listener(pod_ip, 0) as listener:
        yield listener


@pytest.fixture
def commits_file(monkeypatch, tmp_path, listener, pod_ip):
    file, port = tmp_path / "commits", listener.socket.getsockname()[1]
    file.touch()
    plan = {"models": [KEY], "host": pod_ip, "port": port, "file": str(file)}
    monkeypatch.setenv("PAGETIDE_PINNING", json.dumps(plan))
    monkeypatch.setattr(commit_pinning, "PORT", port)
    return file


async def fetch_proposal(pod_ip, models, is_expected=lambda _: True):
    pod = {"metadata": {"name": "pod"}, "status": {"podIP": pod_ip}}
    async with aiohttp.ClientSession() as http, asyncio.timeout(30):
        while not is_expected(proposal := await commit_pinning.fetch_proposal(http, pod, models)):
            await asyncio.sleep(0.01)
        return proposal


def test_server_proposes_commit_and_loads_pinned_one(commits_file, listener, pod_ip):
    with ThreadPoolExecutor() as threads:
        revision = threads.submit(get_pinned_revision, "org/model", None, lambda: PROPOSED)
        try:
            assert asyncio.run(
                fetch_proposal(pod_ip, [KEY], is_expected=lambda proposal: proposal == {KEY: PROPOSED})
            )
            assert asyncio.run(fetch_proposal(pod_ip, ["org/other@main"])) == {}
            assert not revision.done()
        finally:
            commits_file.write_text(json.dumps({KEY: PINNED}))
    assert revision.result() == PINNED
    listener.listen()  # The port has been released.


def test_later_server_reads_commit_from_environment(commits_file, monkeypatch):
    monkeypatch.setenv("PAGETIDE_COMMITS", json.dumps({KEY: PINNED}))
    assert get_pinned_revision("org/model", "main", pytest.fail) == PINNED
    assert get_pinned_revision("org/tokenizer", "v1", pytest.fail) == "v1"
