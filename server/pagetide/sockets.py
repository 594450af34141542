"""Creates TCP server sockets for IPv4, IPv6 or both."""

import socket

ALL_INTERFACES = ""  # As a host: every address of every IP family that the kernel supports.


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a socket that is bound but not listening, unlike that of `socket.create_server`."""
    is_dual_stack = host == ALL_INTERFACES and socket.has_dualstack_ipv6()
    server_socket = socket.socket(socket.AF_INET6 if is_dual_stack or ":" in host else socket.AF_INET)
    try:
        server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if is_dual_stack:
            server_socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        server_socket.bind((host, port))
    except OSError:
        server_socket.close()
        raise
    return server_socket


def format_address(host: str, port: int) -> str:
    """Return HOST:PORT as in a URL, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
