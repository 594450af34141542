"""Real NIXL between two engines in this process, for models with several KV cache groups."""

import logging
import os
import re
from dataclasses import replace
from unittest.mock import patch

import pytest

from pagetide.config.engine import EngineConfig
from pagetide.config.kv_transfer import KVTransferConfig
from pagetide.engine.core import Engine
from pagetide.kv_connectors import select_connector
from pagetide.protocol.engine import NewSequence
from tests.kv_connectors.helpers import wait_for_sequences
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.engine import create_greedy_params, create_random_prompts, generate, run_until_idle
from tests.support.families import write_family
from tests.support.servers import wait_until

(PROMPT,), PARAMS = create_random_prompts(VOCAB_SIZE, 20 * 16 + 5), create_greedy_params(8, logprobs=0)


@patch.dict(os.environ, UCX_TLS="tcp")
def generate_with_transfer(prefill, decode, caplog):
    """Returns each engine's output for PROMPT."""
    caplog.set_level(logging.INFO, "pagetide")

    def start_connector(engine, **options):
        return select_connector(KVTransferConfig(**options))(engine, "fingerprint")

    producer = start_connector(prefill, kv_role="prefill", kv_peer=("127.0.0.1",), kv_port=0)
    address = re.search(r"KV producer listening at (\S+)", caplog.text)[1]
    consumer = start_connector(decode, kv_role="decode", kv_peer=(address,))
    wait_until(lambda: caplog.text.count("KV peers: 127.0.0.1") == 2, "both allowlists")

    (expected,) = generate(prefill, [PROMPT], PARAMS)
    consumer.add_request([NewSequence(0, PROMPT, PARAMS, kv_transfer_params=producer.kv_transfer_params)])
    decode.add_sequence(*wait_for_sequences(consumer, producer))
    return expected, run_until_idle(decode)[0]


@pytest.mark.parametrize(
    ("family", "expected_tokens", "expected_blocks"),
    [
        ("gemma3", 20 * 16, 20 + 2),  # 2 cover the window
        ("gemma4_unified", 20 * 16, 10 + 2),  # the global layers' blocks hold 32 tokens
        ("qwen3_5", 19 * 16, 19 + 4),  # 4 hold the snapshot, which precedes the prompt's last 8 tokens
    ],
)
def test_transfer_loads_every_group(require_nixl, tmp_path, caplog, family, expected_tokens, expected_blocks):
    write_family(tmp_path, family, **{"global_head_dim": 16} if family == "gemma4_unified" else {})
    config = EngineConfig(model=str(tmp_path), device="cpu", dtype="float32", num_gpu_blocks_override=64)
    decode = Engine(config)
    expected, output = generate_with_transfer(Engine(config), decode, caplog)

    stats = decode.get_stats().transfers
    block_bytes = sum(tensor[0].nbytes for tensor in decode.block_transfer.tensors)
    assert (stats.num_tokens, stats.num_bytes) == (expected_tokens, expected_blocks * block_bytes)
    assert (output.token_ids, output.cached_tokens) == (expected.token_ids, 0)
    expected_logprobs = [each.logprob for each in expected.logprobs]
    assert [each.logprob for each in output.logprobs] == pytest.approx(expected_logprobs, abs=1e-4)


@pytest.fixture
def fp8_config(require_nixl, tmp_path):
    write_family(tmp_path, "llama")
    return EngineConfig(model=str(tmp_path), device="cpu", kv_cache_dtype="fp8", num_gpu_blocks_override=64)


def test_transfer_loads_fp8_blocks(fp8_config, caplog):
    decode = Engine(fp8_config)
    expected, output = generate_with_transfer(Engine(fp8_config), decode, caplog)
    assert decode.get_stats().transfers.num_tokens == 20 * 16
    assert output.token_ids == expected.token_ids


def test_transfer_rejects_another_kv_cache_dtype(fp8_config, caplog):
    decode = Engine(replace(fp8_config, kv_cache_dtype="auto"))
    _, output = generate_with_transfer(Engine(fp8_config), decode, caplog)
    assert "KV layout mismatch" in caplog.text
    assert (decode.get_stats().transfers.num_tokens, len(output.token_ids)) == (0, 8)
