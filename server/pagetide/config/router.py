"""The options of `pagetide route`."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from pagetide.config.http import HttpConfig
from pagetide.config.options import option
from pagetide.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class RouterConfig(HttpConfig):
    backend: tuple[str, ...] = option((), "URL of a backend server. Repeatable", repeats=True)
    service: str | None = option(None, "Discover backends from the EndpointSlices of this Service")
    namespace: str | None = option(None, "Namespace of --service")
    prefill_backend: tuple[str, ...] = option(
        (), "URL of a backend with --kv-role prefill. Repeatable", repeats=True
    )
    prefill_service: str | None = option(None, "Discover prefill backends from this Service")
    min_prefill_tokens: int = option(
        256, "Minimum estimated number of uncached prompt tokens for disaggregated prefill", at_least=1
    )
    served_model_name: tuple[str, ...] = option(
        (), "Model names whose requests are queued even if no backend serves them"
    )
    max_num_queued_reqs: int = option(4096, "Maximum number of queued requests for each model", at_least=0)
    max_queued_bytes: int = option(
        128 * 2**20, "Maximum total size of request bodies that are queued or being received", at_least=1
    )
    queue_timeout: float = option(900.0, "Seconds that a request may wait in the queue", above=0)
    target_ttft: float = option(
        5.0,
        "Time to first token (TTFT) SLO, in seconds. Requests that can still meet it are dispatched first",
        above=0,
    )
    max_retries: int = option(2, "Maximum number of retries of a request after backend failures", at_least=0)
    backend_timeout: float = option(
        10.0, "Seconds without a heartbeat before a backend is considered failed", at_least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.backend) == bool(self.service):
            raise StartupError("Set either --backend URL, or --service NAME and --namespace NAME.")
        if bool(self.service) != bool(self.namespace):
            raise StartupError("--service and --namespace must be set together.")
        if self.prefill_backend if self.service else self.prefill_service:
            raise StartupError(
                "--prefill-backend requires --backend, and --prefill-service requires --service."
            )
        for flag, urls in ("--backend", self.backend), ("--prefill-backend", self.prefill_backend):
            for url in urls:
                if not _is_origin(url):
                    raise StartupError(
                        f"{flag} cannot be {url!r}. Expected a URL such as http://127.0.0.1:8001."
                    )

    @property
    def backend_urls(self) -> set[str]:
        return {_normalize_url(url) for url in self.backend}

    @property
    def prefill_urls(self) -> set[str]:
        return {_normalize_url(url) for url in self.prefill_backend}


def _normalize_url(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")  # An OpenAI client's base_url has this suffix.


def _is_origin(url: str) -> bool:
    try:
        parts = urlsplit(_normalize_url(url))
        host = (parts.hostname or "").encode("idna")  # Fails if DNS resolution would.
        has_address = bool(host) and parts.port != 0 and parts.username is None
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_address and not any(parts[2:])
