"""The options for prefill/decode (P/D) disaggregation."""

from dataclasses import dataclass
from ipaddress import ip_address
from typing import Literal
from urllib.parse import urlsplit

from pagetide.config.engine import EngineConfig
from pagetide.config.options import option
from pagetide.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class KVTransferConfig:
    kv_role: Literal["prefill", "decode"] | None = option(
        None,
        "A prefill server computes prompts, and a decode server reads their KV blocks from it",
    )
    kv_peer: tuple[str, ...] = option(
        (),
        "HOST or HOST:PORT of servers in the other role. A name resolves to all its addresses. "
        "KV transfer connections are allowed only to and from these",
        repeats=True,
    )
    kv_host: str = option("127.0.0.1", "This server's IP address for KV transfers")
    kv_port: int = option(
        8100,
        "The port on which prefill servers listen for KV transfers; 0 picks a free port",
        at_least=0,
        at_most=65535,
    )
    kv_transfer_timeout: float = option(
        10.0, "Seconds before a KV transfer times out and its blocks are released", above=0
    )

    def __post_init__(self) -> None:
        if bool(self.kv_role) != bool(self.peers):
            raise StartupError("--kv-role and --kv-peer must be set together.")
        try:
            is_specific_address = not ip_address(self.kv_host).is_unspecified
        except ValueError:
            is_specific_address = False
        if not is_specific_address:
            raise StartupError(f"Invalid --kv-host {self.kv_host!r}: use the IP address that peers reach.")

    @property
    def peers(self) -> list[tuple[str, int]]:
        return [_parse_peer(peer, self.kv_port) for peer in self.kv_peer]

    def check_compatibility(self, engine_config: EngineConfig, *, behind_router: bool) -> None:
        if not self.kv_role:
            return
        if not behind_router:
            raise StartupError("--kv-role requires --behind-router: the router assigns prefill servers.")
        if not engine_config.enable_prefix_caching:
            raise StartupError("--kv-role requires the prefix cache: remove --no-enable-prefix-caching.")
        if engine_config.tensor_parallel_size > 1:
            raise StartupError("--kv-role supports only one device: remove --tensor-parallel-size.")


def _parse_peer(peer: str, default_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{peer}")
        if parts.hostname and parts.netloc == peer and parts.username is None:
            return parts.hostname.encode("idna").decode(), parts.port or default_port
    except ValueError:
        pass
    raise StartupError(
        f"Invalid --kv-peer {peer!r}: use a form such as 10.0.0.7, prefill:8100 or [::1]:8100."
    )
