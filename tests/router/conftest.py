import os
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.router.fakes import FaultProxy, serve_in_thread
from tests.support.checkpoints import write_checkpoint, write_tuned_copy
from tests.support.servers import run_router, run_server, wait_until
from tests.support.tagged_model import write_tagged_tokenizer

TINY_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "max_position_embeddings": 32768,
}


@pytest.fixture(scope="package")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny") / "model"
    write_checkpoint(directory, **TINY_CONFIG)
    write_tagged_tokenizer(directory)
    return directory


@pytest.fixture(scope="package")
def servers(model_directory, tmp_path_factory):
    """All start concurrently. The first four are shared, and one test terminates each of the others."""
    model = model_directory
    copy, tuned = (tmp_path_factory.mktemp("tiny") / "model" for _ in range(2))
    shutil.copytree(model, copy)
    write_tuned_copy(model, tuned)
    roles = {
        "base": (model, "--max-num-seqs", "4", "--scheduling-policy", "priority"),
        "tuned": (tuned,),
        "speculative": (model, "--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}'),
        "second_model": (tuned, "--served-model-name", "second", "alias"),
        "killed": (copy,),
        "crashed": (copy,),
        "evicted": (copy, "--shutdown-timeout", "0"),
        "replaced": (tuned,),
        "drained": (copy,),
        "expired": (copy, "--shutdown-timeout", "0"),
    }
    common = "--behind-router", "--dtype", "float32", "--served-model-name", "tiny"
    keys = "--api-key", "unused", "key-of-alice", "key-of-bob"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with ExitStack() as exit_stack:
        started = {
            role: exit_stack.enter_context(
                run_server(*common, *keys, *flags, model=directory, wait=False, env=environment)
            )
            for role, (directory, *flags) in roles.items()
        }
        for server in started.values():
            server.wait_until_ready()
            server.http.headers["Authorization"] = "Bearer unused"
        yield SimpleNamespace(**started)


def count_backends(router):
    families = text_string_to_metric_families(router.http.get("/metrics").text)
    (family,) = [family for family in families if family.name == "pagetide_router_backends"]
    return sum(sample.value for sample in family.samples)


@pytest.fixture
def exit_stack():
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def start_proxy(exit_stack):
    return lambda server, **faults: exit_stack.enter_context(serve_in_thread(FaultProxy(server, **faults)))


@pytest.fixture
def start_router(exit_stack):
    """Start a router, and wait until it has a load report from each backend that is up."""

    def start_router(backends, *flags, **popen_options):
        urls = [flag for backend in backends for flag in ("--backend", backend.url)]
        router = exit_stack.enter_context(run_router(*urls, "--api-key", "unused", *flags, **popen_options))
        router.http.headers["Authorization"] = "Bearer unused"
        num_up = sum(getattr(backend, "is_up", True) for backend in backends)
        wait_until(lambda: count_backends(router) >= num_up, "the backends")
        return router

    return start_router
