"""LLM serving with continuous batching and paged attention."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pagetide.llm import LLM
    from pagetide.sampling_params import SamplingParams

__all__ = ["LLM", "SamplingParams"]

# Loaded on first use: the operator and the router import this package too, and have no torch.
_LAZY_MODULES = {"LLM": "pagetide.llm", "SamplingParams": "pagetide.sampling_params"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'pagetide' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
