"""Downloads the files that serving needs from the Hugging Face Hub, with retries and a cache fallback."""

import glob
import itertools
import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from pagetide.config.engine import ModelImplementation
from pagetide.errors import ExitReason, StartupError
from pagetide.models.config import MODELOPT_CONFIG_FILE
from pagetide.models.resolve import resolve_model_config, select_implementation
from pagetide.models.shards import INDEX_FILE, SINGLE_FILE, read_shard_names

logger = logging.getLogger(__name__)

# Exact names, because "*.json" also matches in subdirectories such as data/.
METADATA_PATTERNS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    INDEX_FILE,
    MODELOPT_CONFIG_FILE,
]
MAX_ATTEMPTS = 5
MAX_RETRY_DELAY = 300  # Seconds: the length of the Hub's rate limit window.
_HUB_ERRORS = (OSError, httpx.HTTPError, errors.HFValidationError, errors.XetDownloadError)


def download_model(
    model: str,
    revision: str | None,
    cache_directory: str | None,
    *,
    weights: bool,
    model_impl: ModelImplementation = "auto",
) -> Path:
    """Return the snapshot directory, which is named after its commit."""
    snapshot = _Snapshot(model, revision or "main", cache_directory, weights, model_impl)
    is_commit = re.fullmatch("[0-9a-f]{40}", snapshot.revision)
    # Only the cached listing can prove that optional files, such as the chat template, are not missing.
    if is_commit and snapshot.list_files(snapshot.revision) and (cached := snapshot.find_cached()):
        return cached
    attempts = itertools.count(1)
    while True:
        try:
            return snapshot.download_files()
        except _HUB_ERRORS as error:
            cause = _get_cause(error)
            if not isinstance(error, errors.RevisionNotFoundError) and (cached := snapshot.find_cached()):
                if not constants.is_offline_mode():
                    logger.warning(
                        "Using the cached commit %s of %s (%s).", cached.name, model, _describe_error(cause)
                    )
                return cached
            attempt = next(attempts)
            if attempt == MAX_ATTEMPTS or not _is_transient(cause):
                message = f"Model {model!r} {_explain_failure(cause, revision)}."
                raise StartupError(message, reason=_get_exit_reason(cause)) from None
            delay = min(_get_retry_after(cause) or 2 ** (attempt - 1), MAX_RETRY_DELAY)
            logger.warning("Retrying the download of %s in %d s (%s).", model, delay, _describe_error(cause))
        time.sleep(delay)


@dataclass(frozen=True)
class _Snapshot:
    model: str
    revision: str
    cache_directory: str | None
    include_weights: bool
    model_impl: ModelImplementation

    def download_files(self) -> Path:
        # snapshot_download resolves a revision with no timeout, so it hangs if a firewall drops packets.
        HfApi().model_info(self.model, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return self._fetch_snapshot(local_files_only=False)

    def find_cached(self) -> Path | None:
        with suppress(*_HUB_ERRORS):
            return self._fetch_snapshot(local_files_only=True)
        return None

    def list_files(self, commit: str) -> set[str]:
        """The repository's files according to the cache, or an empty set if it has no listing."""
        with suppress(errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
            tree = get_cached_repo_tree(self.model, revision=commit, cache_dir=self.cache_directory)
            return {file.path for file in tree}
        return set()

    def _fetch_snapshot(self, *, local_files_only: bool) -> Path:
        def fetch_files(revision: str, patterns: list[str]) -> Path:
            return Path(
                snapshot_download(
                    self.model,
                    revision=revision,
                    cache_dir=self.cache_directory,
                    allow_patterns=patterns,
                    local_files_only=local_files_only,
                )
            )

        directory = fetch_files(self.revision, METADATA_PATTERNS)
        if not self.include_weights:
            return directory
        select_implementation(directory, self.model_impl)  # Reject it before its weights download.
        names = self._select_shards(directory)
        if not local_files_only and not all((directory / name).exists() for name in names):
            resolve_model_config(directory, self.model_impl, isolated=True)
        fetch_files(directory.name, [*map(glob.escape, names)])
        if missing := [name for name in names if not (directory / name).exists()]:
            raise FileNotFoundError(f"{missing[0]} is missing")
        return directory

    def _select_shards(self, directory: Path) -> list[str]:
        """The names that `find_shards` will return once they are downloaded."""
        listing = self.list_files(directory.name)
        is_single = SINGLE_FILE in listing or (directory / SINGLE_FILE).exists()
        is_sharded = not is_single and (directory / INDEX_FILE).exists()
        names = read_shard_names(directory / INDEX_FILE) if is_sharded else [SINGLE_FILE]
        if listing and (missing := [name for name in names if name not in listing]):
            raise StartupError(
                f"Model {self.model!r} has no file {missing[0]}: use a repository with safetensors weights."
            )
        return names


def _get_cause(error: BaseException) -> BaseException:
    """huggingface_hub reports a failed request as a cache miss, caused by the request's error."""
    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return not constants.is_offline_mode() and isinstance(
        error, httpx.TransportError | errors.XetDownloadError | ConnectionError | TimeoutError
    )


def _get_retry_after(error: BaseException) -> int | None:
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    if (seconds := error.response.headers.get("Retry-After", "")).isdecimal():
        return int(seconds)
    rate_limit = parse_ratelimit_headers(error.response.headers)
    return rate_limit.reset_in_seconds if rate_limit and not rate_limit.remaining else None


def _describe_error(error: BaseException) -> str:
    if isinstance(error, httpx.TimeoutException):
        return f"the Hub did not answer in {error.request.extensions['timeout']['read']} s"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the Hub returned HTTP {error.response.status_code}"
    return str(error).partition("\n")[0]


def _get_exit_reason(error: BaseException) -> ExitReason | None:
    match error:
        case errors.GatedRepoError():
            return ExitReason.MODEL_GATED
        case errors.RevisionNotFoundError() | errors.RepositoryNotFoundError() | errors.HFValidationError():
            return ExitReason.MODEL_NOT_FOUND
    return None


def _explain_failure(error: BaseException, revision: str | None) -> str:
    match error:
        case errors.GatedRepoError():
            return "is gated: accept its license on the Hub and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"has no revision {revision!r}: check --revision"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "is neither a directory nor on the Hub: check its spelling, and HF_TOKEN if it is private"
        case errors.OfflineModeIsEnabled():
            return "is not fully cached, and HF_HUB_OFFLINE is set: unset it to download the model"
        case errors.HfHubHTTPError() if error.response.status_code == 429:
            remedy = "try again later, or set HF_TOKEN for a higher rate limit"
        case errors.HfHubHTTPError() if error.response.status_code < 500:
            remedy = "check its spelling, HF_TOKEN and HF_ENDPOINT"
        case _:
            remedy = "check the network and the disk"
    return f"could not be downloaded ({_describe_error(error)}): {remedy}"
