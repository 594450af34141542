"""Two ways to make Linux drop connections to a listening socket from all but the allowed addresses."""

import ctypes
import secrets
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network, summarize_address_range
from itertools import pairwise

type IpAddress = IPv4Address | IPv6Address
type IpNetwork = IPv4Network | IPv6Network
type SocketFilter = BpfFilter | TcpMd5Filter

# From <linux/filter.h>. An instruction is an opcode, two jump offsets (if true, if false) and a constant.
_SO_ATTACH_FILTER = 26
_SOCK_FILTER = struct.Struct("HBBI")
_BPF_LD_ABS, _BPF_ST, _BPF_LD_MEM, _BPF_JEQ, _BPF_RET = 0x20, 0x02, 0x60, 0x15, 0x06
_ACCEPT_PACKET, _DROP_PACKET = 2**32 - 1, 0
_SKF_NET_OFF = 2**32 - 0x100000
# The source address's offset in the IP header, and its length in 32-bit words.
_SOURCE_ADDRESS_FIELDS = {socket.AF_INET: (12, 1), socket.AF_INET6: (8, 4)}

# From <linux/tcp.h>. The fields are address, flags, prefix length, key length, interface index and key.
_TCP_MD5SIG_EXT, _TCP_MD5SIG_FLAG_PREFIX = 32, 1
_TCP_MD5SIG = struct.Struct("128sBBHi80s")


def attach_filter(listener: socket.socket) -> SocketFilter:
    """The filter initially allows no address."""
    try:
        return BpfFilter(listener)
    except PermissionError:
        return TcpMd5Filter(listener)


class BpfFilter:
    """A classic BPF program that matches each packet's source. Recent kernels require CAP_NET_ADMIN."""

    def __init__(self, listener: socket.socket) -> None:
        self.listener = listener
        self.set_allowed([])

    def set_allowed(self, addresses: list[IpAddress]) -> None:
        program = b"".join(_SOCK_FILTER.pack(*each) for each in self._generate_instructions(addresses))
        buffer = ctypes.create_string_buffer(program)
        sock_fprog = struct.pack("HP", len(program) // _SOCK_FILTER.size, ctypes.addressof(buffer))
        self.listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, sock_fprog)

    def _generate_instructions(self, addresses: list[IpAddress]) -> Iterator[tuple[int, int, int, int]]:
        offset, num_words = _SOURCE_ADDRESS_FIELDS[self.listener.family]
        for index in range(num_words):
            yield _BPF_LD_ABS, 0, 0, _SKF_NET_OFF + offset + 4 * index
            yield _BPF_ST, 0, 0, index
        for address in addresses:
            for index, word in enumerate(struct.unpack(f"!{num_words}I", address.packed)):
                yield _BPF_LD_MEM, 0, 0, index
                yield _BPF_JEQ, 0, 2 * (num_words - index) - 1, word  # A mismatch jumps to the next address.
            yield _BPF_RET, 0, 0, _ACCEPT_PACKET
        yield _BPF_RET, 0, 0, _DROP_PACKET


class TcpMd5Filter:
    """Requires TCP MD5 signatures (RFC 2385) from every other network, with a key that is never shared.

    Each allowed address costs about a dozen keys, and older kernels have little option memory for them.
    """

    def __init__(self, listener: socket.socket) -> None:
        self.listener = listener
        self._key = secrets.token_bytes(32)
        self._all_addresses = ip_network("::/0" if listener.family == socket.AF_INET6 else "0.0.0.0/0")
        self._blocked_networks: set[IpNetwork] = set()
        self.set_allowed([])

    def set_allowed(self, addresses: list[IpAddress]) -> None:
        """Every address is blocked during the update, so a failure leaves the port closed."""
        complement = set(self._iterate_complement(addresses))
        self._block_network(self._all_addresses)
        for network in self._blocked_networks - complement - {self._all_addresses}:
            self._unblock_network(network)
        for network in complement - self._blocked_networks:
            self._block_network(network)
        if addresses:
            self._unblock_network(self._all_addresses)

    def _iterate_complement(self, addresses: list[IpAddress]) -> Iterator[IpNetwork]:
        """Yield networks that cover every address except `addresses`."""
        address_type = type(self._all_addresses.network_address)
        bounds = [-1, *sorted(map(int, addresses)), self._all_addresses.num_addresses]
        for lower, upper in pairwise(bounds):
            if upper - lower > 1:
                yield from summarize_address_range(address_type(lower + 1), address_type(upper - 1))

    def _block_network(self, network: IpNetwork) -> None:
        self._set_key(network, self._key)
        self._blocked_networks.add(network)

    def _unblock_network(self, network: IpNetwork) -> None:
        self._set_key(network, b"")
        self._blocked_networks.remove(network)

    def _set_key(self, network: IpNetwork, key: bytes) -> None:
        sockaddr_header = struct.pack("H2x" if network.version == 4 else "H6x", self.listener.family)
        sockaddr = sockaddr_header + network.network_address.packed
        option = _TCP_MD5SIG.pack(sockaddr, _TCP_MD5SIG_FLAG_PREFIX, network.prefixlen, len(key), 0, key)
        self.listener.setsockopt(socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, option)
