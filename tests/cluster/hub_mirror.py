"""A mirror of one gated Hub repository, served from a directory, for a cluster that has no route out."""

import contextlib
import hashlib
import itertools
import json
import os
import socket
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from pagetide.sockets import format_address


def _sha1(value):
    return hashlib.sha1(str(value).encode()).hexdigest()


@contextlib.contextmanager
def serve_hub_mirror(repository, directory, token):
    """Yield the server, with `url` and `downloads`. With `moves_head`, each lookup gets a new commit."""
    sizes = {path.name: path.stat().st_size for path in directory.iterdir() if path.is_file()}
    tree = [{"type": "file", "path": name, "size": size, "oid": _sha1(name)} for name, size in sizes.items()]
    pushes = itertools.count()

    class Handler(SimpleHTTPRequestHandler):
        commit = ""

        def send_head(self):
            path = urlsplit(self.path).path
            *_, before, last = path.split("/")
            if path.startswith(f"/api/models/{repository}/"):  # the Hub lists a gated model's files to anyone
                head = _sha1(next(pushes) if server.moves_head else "main")
                info = {"id": repository, "sha": last if len(last) == 40 else head}
                return self.respond(200, json.dumps(tree if "/tree/" in path else info))
            if not path.startswith(f"/{repository}/resolve/"):
                return self.respond(401, error="RepoNotFound")
            if self.headers["Authorization"] != f"Bearer {token}":
                return self.respond(401, error="GatedRepo")
            self.commit, self.path = before, f"/{last}"
            if self.command == "GET":
                server.downloads.append((before, last))
            return super().send_head()

        def respond(self, status, body="", error=""):
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            self.end_headers()
            self.wfile.write(body.encode())

        def end_headers(self):
            self.send_header("X-Repo-Commit", self.commit)
            self.send_header("ETag", f'"{_sha1(self.path[1:])}"')
            super().end_headers()

    address = os.environ["PAGETIDE_TEST_NODE_IP"]

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET

    with Server((address, 0), lambda *request: Handler(*request, directory=directory)) as server:
        server.url = f"http://{format_address(address, server.server_port)}"
        server.moves_head, server.downloads = False, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
