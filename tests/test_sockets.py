"""These sockets are bound but never listen, so nothing outside loopback can connect to them."""

import errno
import socket

import pytest

from pagetide.sockets import ALL_INTERFACES, bind_socket

pytestmark = pytest.mark.unit


def is_in_use(host, port):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        try:
            probe.bind((host, port))
        except OSError as error:
            assert error.errno == errno.EADDRINUSE
            return True
    return False


@pytest.mark.parametrize(
    "host, expected",
    [
        (ALL_INTERFACES, (True, True)),
        ("0.0.0.0", (True, False)),
        ("127.0.0.1", (True, False)),
        ("::1", (False, True)),
    ],
)
def test_bind_socket_covers_the_ip_families_of_its_host(host, expected):
    with bind_socket(host, 0) as server_socket:
        port = server_socket.getsockname()[1]
        assert (is_in_use("127.0.0.1", port), is_in_use("::1", port)) == expected


def test_bind_socket_uses_ipv4_on_a_kernel_without_ipv6(monkeypatch):
    class Ipv4OnlySocket(socket.socket):
        def __init__(self, family, *args):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
            super().__init__(family, *args)

    monkeypatch.setattr(socket, "socket", Ipv4OnlySocket)
    with bind_socket(ALL_INTERFACES, 0) as server_socket:
        assert server_socket.getsockname()[0] == "0.0.0.0"
