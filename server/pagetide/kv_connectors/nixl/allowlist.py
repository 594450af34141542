"""Resolves `--kv-peer`, and allows only those addresses to connect to the KV transfer ports.

NIXL's TCP transport has no authentication, and reads or writes any memory that a client names. The kernel
must therefore drop other connections before NIXL accepts them, and a pod has no privileges for a firewall.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import psutil

from pagetide.config.kv_transfer import KVTransferConfig
from pagetide.errors import StartupError
from pagetide.kv_connectors.nixl.socket_filters import SocketFilter, attach_filter

logger = logging.getLogger(__name__)

type Address = tuple[str, int]

_REFRESH_INTERVAL = 1.0  # seconds
_PROBE_TIMEOUT = 0.02


class PeerAllowlist:
    """The servers in the other role. They come from `--kv-peer` and DNS, never from a request."""

    def __init__(self, config: KVTransferConfig) -> None:
        self.addresses: frozenset[Address] = frozenset()
        self._peers = config.peers
        self._family = socket.AF_INET6 if ":" in config.kv_host else socket.AF_INET
        self._filters: list[SocketFilter] = []

    @contextmanager
    def filter_new_listeners(self) -> Iterator[None]:
        """Each port that this process opens in the block drops all connections until `start_refreshing`."""
        existing_fds = _list_listening_fds()
        yield
        try:
            for fd in _list_listening_fds() - existing_fds:
                self._filters.append(attach_filter(socket.socket(fileno=os.dup(fd))))
        except OSError as error:
            raise StartupError(
                f"Cannot filter connections to the KV transfer ports ({error}): remove --kv-role."
            ) from None
        for socket_filter in self._filters:
            _check_port_blocked(socket_filter.listener)

    def start_refreshing(self) -> None:
        threading.Thread(target=self._refresh_forever, name="kv-allowlist", daemon=True).start()

    def _refresh_forever(self) -> None:
        while True:
            if (addresses := self._resolve_peers()) != self.addresses:
                hosts = sorted({host for host, _ in addresses})
                try:
                    self._set_allowed_hosts(hosts)
                    logger.info("KV peers: %s.", ", ".join(hosts) or "none")
                except OSError as error:
                    self._set_allowed_hosts(())
                    logger.error(
                        "Cannot allow %d KV peers (%s): increase net.core.optmem_max.", len(hosts), error
                    )
                self.addresses = addresses
            time.sleep(_REFRESH_INTERVAL)

    def _resolve_peers(self) -> frozenset[Address]:
        """A name that fails to resolve has no addresses, because its old ones may have been reassigned."""
        addresses = set()
        for name, port in self._peers:
            with suppress(OSError):
                for *_, socket_address in socket.getaddrinfo(name, port, self._family, socket.SOCK_STREAM):
                    addresses.add((str(socket_address[0]), port))
        return frozenset(addresses)

    def _set_allowed_hosts(self, hosts: Collection[str]) -> None:
        """Established connections are unaffected."""
        for socket_filter in self._filters:
            is_ipv6 = socket_filter.listener.family == socket.AF_INET6
            socket_filter.set_allowed([ip_address(host) for host in hosts if (":" in host) == is_ipv6])


def _list_listening_fds() -> set[int]:
    return {each.fd for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN}


def _check_port_blocked(listener: socket.socket) -> None:
    """The port was briefly unfiltered, and a sandbox may accept a socket option without applying it."""
    host, port = listener.getsockname()[:2]
    for connection in psutil.net_connections("tcp"):
        if connection.laddr == (host, port) and connection.raddr and connection.raddr.ip != host:
            raise StartupError(
                f"{connection.raddr.ip} connected to KV transfer port {port} before it was filtered: "
                "restart the server."
            )
    try:
        socket.create_connection((host, port), _PROBE_TIMEOUT).close()
    except TimeoutError:
        return
    raise StartupError(f"The socket filter on KV transfer port {port} has no effect: remove --kv-role.")
