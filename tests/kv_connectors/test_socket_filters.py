import socket
from contextlib import suppress
from ipaddress import ip_address

import pytest

from pagetide.kv_connectors.nixl.socket_filters import BpfFilter, TcpMd5Filter

SOURCES = [f"127.0.0.{octet}" for octet in range(1, 6)]


def list_allowed_sources(listener, sources):
    def can_connect(source):
        with suppress(TimeoutError), socket.create_connection(listener.getsockname()[:2], 0.05, (source, 0)):
            return True

    return list(filter(can_connect, sources))


@pytest.fixture(params=[BpfFilter, TcpMd5Filter])
def socket_filter(request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        try:
            socket_filter = request.param(listener)
        except PermissionError:
            pytest.skip("This kernel requires CAP_NET_ADMIN to attach a BPF filter.")
        yield socket_filter


def test_filter_allows_only_the_current_peers(socket_filter):
    assert list_allowed_sources(socket_filter.listener, SOURCES[:1]) == []
    for peers in SOURCES[1:3], SOURCES[::2], []:
        socket_filter.set_allowed([ip_address(host) for host in ("10.1.2.3", *peers, "192.168.0.1")])
        assert list_allowed_sources(socket_filter.listener, SOURCES) == peers


def test_filter_fails_closed_with_too_many_peers(socket_filter):
    many_addresses = [ip_address("10.0.0.0") + 1021 * index for index in range(3000)]
    with pytest.raises(OSError):
        socket_filter.set_allowed([ip_address(SOURCES[0]), *many_addresses])
    assert list_allowed_sources(socket_filter.listener, SOURCES[1:3]) == []
    socket_filter.set_allowed([ip_address(SOURCES[1])])
    assert list_allowed_sources(socket_filter.listener, SOURCES[:3]) == [SOURCES[1]]
