"""The server's side of commit pinning, which protocol/commit_pinning.py describes."""

import json
import logging
import os
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

from pagetide.protocol.commit_pinning import (
    COMMITS_VARIABLE,
    CONFIG_VARIABLE,
    PROPOSAL_PATH,
    CommitProposal,
    PinningConfig,
    get_model_key,
)
from pagetide.sockets import bind_socket

logger = logging.getLogger(__name__)


def get_pinned_revision(model: str, revision: str | None, resolve_commit: Callable[[], str]) -> str | None:
    """Return the commit that the operator pins `model` to, or `revision` if it does not pin it."""
    config: PinningConfig = json.loads(os.environ.get(CONFIG_VARIABLE, "{}"))
    key = get_model_key(model, revision)
    if key not in config.get("models", []):
        return revision
    if not (commit := _read_commit(config, key)):
        proposal = CommitProposal(model=key, commit=resolve_commit())
        logger.info("Waiting for the operator to pin %s, which resolves to %s.", key, proposal["commit"])
        with _ProposalServer((config["host"], config["port"]), json.dumps(proposal).encode()) as server:
            while not (commit := _read_commit(config, key)):
                server.handle_request()
    logger.info("%s is pinned to %s.", key, commit)
    return commit


def _read_commit(config: PinningConfig, key: str) -> str | None:
    for commits in (Path(config["file"]).read_text(), os.environ.get(COMMITS_VARIABLE)):
        if commit := json.loads(commits or "{}").get(key):
            return commit
    return None


class _ProposalServer(ThreadingTCPServer):
    """Listens on the API port, which is bound but not yet listening, so the pod needs no second port."""

    daemon_threads = True
    timeout = 0.05

    def __init__(self, address: tuple[str, int], body: bytes) -> None:
        self._address = address

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self.send_response_only(200 if self.path == PROPOSAL_PATH else 503)  # Probes must fail.
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        super().__init__(address, Handler)

    def server_bind(self) -> None:
        self.socket.close()  # The base class's socket is IPv4-only.
        self.socket = bind_socket(*self._address)
