"""The keys of `--speculative-config`."""

from dataclasses import dataclass
from typing import Literal

from pagetide.errors import StartupError

# Total over a step's sequences. Each draft token needs a row of logits, for which memory is reserved.
MAX_STEP_DRAFT_TOKENS = 128

_DEFAULT_DRAFT_LENGTHS = {"ngram": 24, "draft_model": 4}
_DEFAULT_LOOKUP_RANGE = (2, 8)
_MAX_LOOKUP = 64
_KEYS_BY_METHOD = {"ngram": ("prompt_lookup_min", "prompt_lookup_max"), "draft_model": ("model", "revision")}


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: Literal["ngram", "draft_model"] = "draft_model"
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None

    def __post_init__(self) -> None:
        for method, keys in _KEYS_BY_METHOD.items():
            for key in keys:
                if method != self.method and getattr(self, key) is not None:
                    raise _build_error(f'{key} requires "method": "{method}"')
        if self.method == "draft_model" and not self.model:
            raise _build_error('set a draft "model", or set "method": "ngram"')
        if self.num_speculative_tokens is not None and self.num_speculative_tokens < 1:
            raise _build_error("num_speculative_tokens must be at least 1")
        for key in _KEYS_BY_METHOD["ngram"]:
            if getattr(self, key) not in (None, *range(1, _MAX_LOOKUP + 1)):
                raise _build_error(f"{key} must be from 1 to {_MAX_LOOKUP}")
        min_length, max_length = self.lookup_range
        if min_length > max_length:
            raise _build_error("prompt_lookup_min must be at most prompt_lookup_max")

    @property
    def max_draft_length(self) -> int:
        return min(self.num_speculative_tokens or _DEFAULT_DRAFT_LENGTHS[self.method], MAX_STEP_DRAFT_TOKENS)

    @property
    def lookup_range(self) -> tuple[int, int]:
        """The n-gram lengths. If only one bound is set, the other's default is clamped to it."""
        min_length, max_length = _DEFAULT_LOOKUP_RANGE
        max_length = self.prompt_lookup_max or max(max_length, self.prompt_lookup_min or 0)
        return self.prompt_lookup_min or min(min_length, max_length), max_length


def _build_error(message: str) -> StartupError:
    return StartupError(f"--speculative-config: {message}.")
