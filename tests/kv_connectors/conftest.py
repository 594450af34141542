import os
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.kv_connectors.helpers import TransferProxy, run_disaggregated_router
from tests.support.checkpoints import write_checkpoint, write_tuned_copy
from tests.support.servers import run_server
from tests.support.tagged_model import write_tagged_tokenizer

# Little compute, and 32 KiB of KV for each token, so that a long prompt overflows a socket's buffers.
MODEL_SETTINGS = {
    "vocab_size": 49152,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}


@pytest.fixture(scope="package")
def require_nixl():
    if sys.version_info >= (3, 15) and not os.environ.get("CI"):
        pytest.skip("NIXL has no build for Python 3.15")


@pytest.fixture(scope="package")
def servers(require_nixl, tmp_path_factory):
    """`decode` reaches each prefill server through its proxy. `reference` has no KV connector."""
    base_model, tuned_model = (tmp_path_factory.mktemp("checkpoint") / "model" for _ in range(2))
    write_checkpoint(base_model, **MODEL_SETTINGS)
    write_tagged_tokenizer(base_model)
    write_tuned_copy(base_model, tuned_model)

    with ExitStack() as stack:

        def start_server(*flags, model=base_model):
            common_flags = "--behind-router", "--dtype", "float32", "--served-model-name", "tiny"
            cache_flags = "--num-gpu-blocks-override", "256"
            environment = os.environ | {"OMP_NUM_THREADS": "1", "UCX_TLS": "tcp"}  # as between machines
            return stack.enter_context(
                run_server(*common_flags, *cache_flags, *flags, model=model, wait=False, env=environment)
            )

        producer_flags = "--kv-role", "prefill", "--kv-port", "0", "--kv-peer", "127.0.0.1"
        producers = {
            "prefill": start_server(*producer_flags, "--kv-transfer-timeout", "3"),
            "disposable": start_server(*producer_flags),
            "tuned": start_server(*producer_flags, model=tuned_model),
            "bfloat16": start_server(*producer_flags, "--dtype", "bfloat16"),
        }
        proxies = {name: stack.enter_context(TransferProxy(server)) for name, server in producers.items()}
        peer_flags = [flag for proxy in proxies.values() for flag in ("--kv-peer", proxy.address)]
        draft_flags = "--speculative-config", f'{{"model": "{base_model}"}}'
        decode = start_server("--kv-role", "decode", *peer_flags, "--kv-transfer-timeout", "3", *draft_flags)
        all_servers = producers | {"decode": decode, "reference": start_server()}
        for server in all_servers.values():
            server.wait_until_ready()
        yield SimpleNamespace(**all_servers, proxies=SimpleNamespace(**proxies))


@pytest.fixture(scope="package")
def router(servers):
    with run_disaggregated_router(servers.decode, servers.prefill) as router:
        yield router
