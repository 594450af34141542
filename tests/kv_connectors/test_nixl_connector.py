"""A real KV producer and consumer on loopback, with no model and a fake in place of NIXL."""

import itertools
import json
import runpy
import socket
import threading
import time
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pagetide.config.kv_transfer import KVTransferConfig
from pagetide.engine.kv_cache.block_transfer import BlockTransfer
from pagetide.kv_connectors.nixl import consumer as consumer_module
from pagetide.kv_connectors.nixl.consumer import KVConsumer
from pagetide.kv_connectors.nixl.producer import KVProducer
from pagetide.kv_connectors.nixl.protocol import MAX_MESSAGE_BYTES, PROTOCOL_VERSION, Connection, Handshake
from pagetide.protocol.engine import NewSequence, TokenParams
from pagetide.protocol.framing import encode_message
from tests.kv_connectors.helpers import wait_for_sequences
from tests.support.previous_release import extract_previous_release
from tests.support.scheduler import add_sequence, create_layout, create_scheduler, run_step

pytestmark = pytest.mark.unit

TIMEOUT = 30  # seconds
PROMPT = list(range(10 * 16 + 5))
PRODUCER_HANDSHAKE = Handshake("producer", "fingerprint", "layout", b"", [])
VERSION_BYTES = encode_message(PROTOCOL_VERSION)

_sequence_ids = itertools.count()


@pytest.fixture(autouse=True)
def extend_handshake_timeout(monkeypatch):
    """With every timeout past the tests' own, a peer that blocks a transfer fails the test."""
    monkeypatch.setattr(consumer_module, "_HANDSHAKE_TIMEOUT", 2 * TIMEOUT)


@pytest.fixture(scope="module")
def previous_protocol(tmp_path_factory):
    directory = tmp_path_factory.mktemp("previous_release")
    extract_previous_release(directory)
    return SimpleNamespace(**runpy.run_path(directory / "server/pagetide/disaggregation/protocol.py"))


def create_block_transfer(windows=(None,), cached_prompt=()):
    scheduler = create_scheduler(layout=create_layout(windows=windows))
    if cached_prompt:
        sequence = add_sequence(scheduler, cached_prompt)
        while sequence.num_output_tokens < 2:
            run_step(scheduler)
        scheduler.finish_sequence(sequence)
    return BlockTransfer(scheduler, Mock()), scheduler.kv_cache


def start_producer(windows=(None,)):
    blocks, _ = create_block_transfer(windows, PROMPT)
    listener = socket.create_server(("127.0.0.1", 0))
    return KVProducer(
        blocks, Mock(handshake=PRODUCER_HANDSHAKE), listener, 2 * TIMEOUT
    ), listener.getsockname()


def create_consumer(blocks, *addresses):
    agent = Mock(handshake=Handshake("consumer", "fingerprint", "layout", b"", []), block_bytes=1)
    allowlist = SimpleNamespace(addresses=frozenset(addresses))
    return KVConsumer(blocks, agent, allowlist, KVTransferConfig(kv_transfer_timeout=2 * TIMEOUT))


def create_sequence(prompt=PROMPT, kv_transfer_params="producer"):
    params = TokenParams(max_tokens=1)
    return NewSequence(next(_sequence_ids), list(prompt), params, kv_transfer_params=kv_transfer_params)


def serve_one_connection(handle_socket):
    """Return the address of a server that calls `handle_socket`, then waits for its client to close."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve_client():
        with listener, listener.accept()[0] as client, suppress(ConnectionError):
            handle_socket(client)
            client.recv(1)

    threading.Thread(target=serve_client, daemon=True).start()
    return listener.getsockname()


def assert_falls_back_to_local_prefill(address, caplog, expected_cause):
    blocks, kv_cache = create_block_transfer()
    consumer, sequence = create_consumer(blocks, address), create_sequence()
    assert consumer.add_request([sequence]) == []
    assert wait_for_sequences(consumer) == [sequence]
    assert (blocks.stats.num_failed, kv_cache.usage) == (1, 0)
    (record,) = caplog.records
    assert expected_cause in record.getMessage() and not record.exc_info


@pytest.mark.parametrize(
    ("windows", "cached_prompt", "expected_tokens", "expected_blocks"),
    [
        ((None,), (), 160, 10),
        ((None,), PROMPT[:65], 96, 6),
        ((None, 32), (), 160, 10 + 2),
        ((32, None), PROMPT[:65], 96, 2 + 6),
    ],
)
def test_consumer_loads_the_missing_blocks_of_each_group(
    windows, cached_prompt, expected_tokens, expected_blocks
):
    producer, address = start_producer(windows)
    blocks, kv_cache = create_block_transfer(windows, cached_prompt)
    consumer = create_consumer(blocks, address)
    consumer.add_request([create_sequence()])
    (sequence,) = wait_for_sequences(consumer, producer)
    assert sequence.num_external_tokens == blocks.stats.num_tokens == expected_tokens
    assert blocks.stats.num_bytes == expected_blocks  # The fake agent's blocks have one byte.
    assert kv_cache.find_cached_prefix(blocks.hash_prompt(sequence).sequence).num_tokens == 160
    assert kv_cache.usage == 0


def test_consumer_shares_a_transfer_between_choices_and_drops_aborted_ones():
    producer, address = start_producer()
    blocks, _ = create_block_transfer()
    consumer, choices = create_consumer(blocks, address), [create_sequence() for _ in range(3)]
    local_sequence = create_sequence(kv_transfer_params="")
    assert consumer.add_request([*choices, local_sequence]) == [local_sequence]
    consumer.abort_sequence(choices[0].id)
    assert [each.id for each in wait_for_sequences(consumer, producer)] == [choices[1].id, choices[2].id]
    assert blocks.stats.num_succeeded == 1


@pytest.mark.parametrize(
    ("data", "expected_cause"),
    [
        (encode_message("pagetide-kv/3\n"), "version mismatch (local=pagetide-kv/2, remote=pagetide-kv/3)"),
        (b"\0\0\0\2\xa1\xff", "version mismatch"),
        (VERSION_BYTES + (MAX_MESSAGE_BYTES + 1).to_bytes(4), "exceeds the limit"),
        (VERSION_BYTES + encode_message([1]), "malformed"),
    ],
    ids=["newer version", "invalid UTF-8", "oversized", "wrong type"],
)
def test_consumer_falls_back_on_an_invalid_handshake(caplog, data, expected_cause):
    address = serve_one_connection(lambda client: client.sendall(data))
    assert_falls_back_to_local_prefill(address, caplog, expected_cause)


def test_consumer_falls_back_on_a_previous_release_producer(caplog, previous_protocol):
    hello = previous_protocol.Hello(previous_protocol.Identity("producer", "fingerprint"), "layout", b"", [])
    address = serve_one_connection(
        lambda client: previous_protocol.Line(client, time.monotonic() + TIMEOUT).send(hello)
    )
    assert_falls_back_to_local_prefill(address, caplog, "protocol version mismatch")


def test_previous_release_consumer_rejects_the_handshake_before_its_timeout(previous_protocol):
    _, address = start_producer()
    with (
        previous_protocol.Line(socket.create_connection(address), time.monotonic() + TIMEOUT) as connection,
        pytest.raises(previous_protocol.TransferError, match="malformed"),
    ):
        connection.receive(previous_protocol.Hello)


def test_producer_closes_a_connection_that_sends_json():
    _, address = start_producer()
    client = socket.create_connection(address)
    with Connection(client, time.monotonic() + TIMEOUT) as connection:
        assert connection.receive_handshake() == PRODUCER_HANDSHAKE
        client.sendall(json.dumps(["AAAA"]).encode() + b"\n")
        with pytest.raises(ConnectionError):
            connection.receive_message(list[int])
