"""The options of `pagetide serve` that `LLM` does not share."""

from dataclasses import dataclass

from pagetide.config.http import HttpConfig
from pagetide.config.options import option


@dataclass(frozen=True, kw_only=True)
class ServerConfig(HttpConfig):
    served_model_name: tuple[str, ...] = option((), "Model names that requests may use. Default: MODEL")
    max_num_queued_reqs: int = option(
        1024,
        "Reject requests with 503 while this many sequences are queued beyond --max-num-seqs",
        at_least=0,
    )
    max_batch_wait_ms: float = option(
        0.0, "Maximum time that an idle engine waits for a batch to fill", at_least=0, at_most=10_000
    )
    behind_router: bool = option(False, "Also accept routed requests. `pagetide route` requires this")
    step_timeout: float = option(
        300.0, "Seconds without progress before the engine is considered hung", above=0
    )
