"""Finds a model's files: in a local directory, or on the Hugging Face Hub."""

from pathlib import Path

from pagetide.config.engine import ModelImplementation
from pagetide.models.pinning import get_pinned_revision

MAX_HUB_TIMEOUT = 24 * 3600  # Seconds. httpcore2 raises OverflowError from 2**31 ms, about 25 days.


def locate_model(
    model: str,
    revision: str | None = None,
    download_dir: str | None = None,
    *,
    weights: bool = True,
    model_impl: ModelImplementation = "auto",
) -> Path:
    """The directory that holds the model, downloaded first if necessary."""
    if (directory := Path(model).expanduser()).is_dir():
        return directory
    limit_hub_timeouts()
    # Imported here because huggingface_hub is slow to import, and a local directory does not need it.
    from pagetide.models.download import download_model

    commit = get_pinned_revision(
        model, revision, lambda: download_model(model, revision, download_dir, weights=False).name
    )
    return download_model(model, commit, download_dir, weights=weights, model_impl=model_impl)


def limit_hub_timeouts() -> None:
    """Clamp the timeouts that huggingface_hub read from the environment to `MAX_HUB_TIMEOUT`."""
    from huggingface_hub import constants

    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        setattr(constants, name, min(getattr(constants, name), MAX_HUB_TIMEOUT))
