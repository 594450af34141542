import os
import resource
import sys

import pytest

from tests.support.servers import run_server
from tests.support.tagged_model import write_tagged_tokenizer

# `get_token_string` raises an exception whose message quotes the token.
FAULTY_SERVER_SCRIPT = (
    "from pagetide import cli; from pagetide.inputs.tokenizer import Tokenizer; "
    "Tokenizer.get_token_string = lambda self, token_id: int(self.decode_token(token_id)); cli.main()"
)


def lower_open_file_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


@pytest.fixture(scope="package")
def server():
    flags = ["--dtype", "float32", "--max-model-len", "2K", "--max-num-seqs", "8"]
    with run_server(
        *flags, "--served-model-name", "smol", "alias", preexec_fn=lower_open_file_limit
    ) as server:
        yield server


@pytest.fixture(scope="package")
def small_server(tmp_path_factory):
    """Has an API key, an injected fault, reasoning and tool tags, 4 + 4 sequences and 256 KV tokens."""
    flags = [
        *("--tokenizer", str(write_tagged_tokenizer(tmp_path_factory.mktemp("tagged")))),
        *("--dtype", "float32", "--num-gpu-blocks-override", "16", "--max-num-seqs", "4"),
        *("--max-num-queued-reqs", "4", "--scheduling-policy", "priority", "--send-timeout", "0.5"),
    ]
    # A key that was read from a file often ends in a newline.
    environment = os.environ | {"VLLM_API_KEY": "secret\n"}
    with run_server(
        *flags, command=(sys.executable, "-P", "-c", FAULTY_SERVER_SCRIPT), env=environment
    ) as server:
        server.client.api_key = "secret"
        server.http.headers["Authorization"] = "Bearer secret"
        yield server
