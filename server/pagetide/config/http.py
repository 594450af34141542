"""The options that `pagetide serve` and `pagetide route` share."""

import os
from dataclasses import dataclass

from pagetide.config.options import option
from pagetide.errors import StartupError

KEY_VARIABLES = ("PAGETIDE_API_KEY", "VLLM_API_KEY")

# Longer than the idle timeouts of clients and proxies, so that a connection never closes as they reuse it.
KEEP_ALIVE_SECONDS = 620


def read_keys_from_environment() -> list[str]:
    return [os.environ[name] for name in KEY_VARIABLES if name in os.environ][:1]


@dataclass(frozen=True, kw_only=True)
class HttpConfig:
    host: str = option("127.0.0.1", "Address to listen on; 0.0.0.0 is all IPv4 interfaces, and '' adds IPv6")
    port: int = option(8000, "Port to listen on; 0 selects a free port", at_least=0, at_most=65535)
    api_key: tuple[str, ...] = option(
        (), f"Accepted API keys. Default: the environment variable {', or else '.join(KEY_VARIABLES)}"
    )
    max_body_bytes: int = option(4 * 2**20, "Maximum request body size", at_least=1)
    send_timeout: float = option(
        60.0, "Seconds before a client that has stopped reading is disconnected", above=0
    )
    shutdown_timeout: float = option(300.0, "Seconds to drain in-flight requests after SIGTERM", at_least=0)

    def __post_init__(self) -> None:
        # Ignoring an empty key would disable authentication on a server that was meant to have it.
        if not all(key.strip() for key in self.api_key):
            variables = " and ".join(KEY_VARIABLES)
            raise StartupError(f"The API key is empty: set or remove --api-key, {variables}.")
