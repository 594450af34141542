"""Connects KV producers and consumers, and observes their transfers."""

import json
import re
import select
import socket
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from pagetide.kv_connectors.nixl.protocol import Connection, TransferError
from pagetide.protocol.router import MEDIA_TYPE, FrameDecoder, RoutedRequest
from tests.support.servers import run_router, wait_until


@contextmanager
def run_disaggregated_router(decode, prefill, *flags):
    with run_router("--backend", decode.url, "--prefill-backend", prefill.url, *flags) as router:
        wait_until(lambda: router.get_metric("pagetide_router_backends"), "the decode server")
        wait_until(lambda: router.get_metric("pagetide_router_prefill_backends"), "the prefill server")
        yield router


def post_routed_request(server, body, **fields):
    """Act as a router, and return the response's payload."""
    content = msgspec.msgpack.encode(RoutedRequest(json.dumps(body).encode(), **fields))
    response = server.http.post(
        "/routed/v1/completions", content=content, headers={"Content-Type": MEDIA_TYPE}
    )
    (frame,) = FrameDecoder().feed(response.raise_for_status().content)
    assert frame.status == 200
    return frame.payload.decode()


def connect_to_producer(server):
    host, port = re.search(r"KV producer listening at (\S+):(\d+)", server.log).groups()
    return Connection(socket.create_connection((host, int(port))), time.monotonic() + 60)


def wait_for_sequences(*connectors, timeout=30):
    """Act as each connector's engine loop, until one releases sequences."""
    while True:
        readable = select.select(connectors, [], [], timeout)[0]
        assert readable, "The transfer is blocked."
        if sequences := [sequence for each in readable for sequence in each.run_between_steps()]:
            return sequences


def count_unread_bytes(process):
    """Sum the receive queues of the process's TCP sockets."""
    port_pairs = {(each.laddr.port, each.raddr.port) for each in process.net_connections("tcp") if each.raddr}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    entries = [[int(row[column].split(":")[1], 16) for column in (1, 2, 4)] for row in rows]
    return sum(num_bytes for local, remote, num_bytes in entries if (local, remote) in port_pairs)


def suspend_process(process):
    process.suspend()
    threads = [psutil.Process(thread.id) for thread in process.threads()]
    wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in threads), "its threads to stop")


class TransferProxy:
    """Relays a producer's control messages, and calls a test's hook just before NIXL reads."""

    def __init__(self, producer):
        self.before_read = None  # called once
        self._producer = producer
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                consumer = Connection(self._listener.accept()[0], time.monotonic() + 60)
                threading.Thread(target=self._relay_transfer, args=[consumer], daemon=True).start()

    def _relay_transfer(self, consumer):
        with suppress(OSError, TransferError), consumer, connect_to_producer(self._producer) as producer:
            consumer.send_handshake(producer.receive_handshake())
            producer.send_message(consumer.receive_message(list[bytes]))
            block_ids = producer.receive_message(list[int])
            if self.before_read:
                hook, self.before_read = self.before_read, None
                hook()
            consumer.send_message(block_ids)
            producer.send_message(consumer.receive_message(bool))
            consumer.send_message(producer.receive_message(bool))
