"""The wire protocol between a router and a server started with `--behind-router`.

The router keeps a GET of `REPORTS_PATH` open, on which the server sends a `LoadReport` whenever its load
changes, and ten times a second as a heartbeat. For each request the router posts a `RoutedRequest`. The
server answers at once with `STATUS_NO_CAPACITY`, an error for the client, or 200 followed by `Frame`s.

The router relays a frame entirely or not at all, so its copy of the resume log matches exactly what the
client has received, and another server can continue the stream from it.

A router with API keys scopes the body's `cache_salt` to the client's tenant, and a server uses the salt as it
is. Servers therefore need neither the clients' keys nor any knowledge of tenants.

Adjacent releases run side by side during an upgrade. Encoded field names therefore never change, a new field
has a default, and any other change needs a new version.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import field

from pagetide.protocol.prefix_index import PrefixHash

if TYPE_CHECKING:
    from pagetide.protocol.engine import StepCost

# 1: Pagetide 0.3.0, which sends no version header.
# 2: The final frame of a successful response carries its `Usage`, which a version 1 router ignores.
SUPPORTED_VERSIONS = (1, 2)
VERSION_HEADER = "Pagetide-Protocol-Versions"
# A router sends these with every request, and a server with its load reports.
VERSION_HEADERS = {VERSION_HEADER: ",".join(map(str, SUPPORTED_VERSIONS))}

PATH_PREFIX = "/routed"  # precedes the path that the client requested
REPORTS_PATH = f"{PATH_PREFIX}/reports"
MEDIA_TYPE = "application/msgpack"
MAX_RESUME_LOG_BYTES = 64 * 2**20  # about five million tokens
MAX_ADDED_BODY_BYTES = 64  # for the `cache_salt` that a router appends to a client's body

# HTTP statuses with which a server rejects a router's request.
STATUS_WRONG_SERVER = 409  # Its fingerprint is not the resume log's, or it is not a prefill server.
STATUS_UNSUPPORTED_VERSION = 412
STATUS_NO_CAPACITY = 429

# Frame statuses. Any but `STATUS_PARTIAL` ends the response, and is its HTTP status.
STATUS_PARTIAL = 0
STATUS_ENGINE_FAILED = 500
STATUS_SHUTTING_DOWN = 503

# Prompts beyond this much prefill time stay in a router's queue, where they can still be reordered.
_MAX_WAITING_PREFILL_SECONDS = 0.25
_FRAME_HEADER = struct.Struct("<HII")  # status, payload size, metadata size

_Count = Annotated[int, msgspec.Meta(ge=0)]


class UnsupportedVersionError(Exception):
    """The peer supports none of `SUPPORTED_VERSIONS`."""


def check_peer_version(headers: Mapping[str, str]) -> None:
    """Raise `UnsupportedVersionError` unless the peer's `headers` state a version that we support."""
    peer_versions = headers.get(VERSION_HEADER, "1")
    if not any(str(version) in map(str.strip, peer_versions.split(",")) for version in SUPPORTED_VERSIONS):
        raise UnsupportedVersionError(
            f"no common router protocol version (local={VERSION_HEADERS[VERSION_HEADER]}, "
            f"peer={peer_versions:.40}); upgrade Pagetide one release at a time"
        )


class RoutedRequest(msgspec.Struct):
    body: bytes  # the client's, which cannot set the other fields
    priority: int = 0
    prefix_hashes: list[PrefixHash] = field(default_factory=list, name="prefix")
    resume_log: bytes = field(default=b"", name="journal")
    prefill_only: bool = False  # The response is then the server's id as a KV producer.
    kv_producer: str = field(default="", name="lender")  # A decode server checks it against its own peers.


class ReplicaLoad(msgspec.Struct, frozen=True, gc=False):
    """A replica's load and spare capacity. It includes the requests of every router."""

    num_sequences: int = field(name="sequences")  # running or waiting
    free_sequences: int  # up to `get_sequence_limit`
    free_tokens: int  # up to `get_waiting_token_limit`
    cache_capacity_tokens: int = field(default=0, name="cache_tokens")
    # A request with a lower priority value is admitted without spare capacity.
    preemption_threshold: int | None = field(default=None, name="preempts_below")
    fingerprint: str = ""  # equal for replicas that would generate the same text
    is_draining: bool = False
    num_pending_prompt_tokens: int = field(default=0, name="prompt_tokens")  # not yet computed
    prefill_seconds_per_token: float = field(default=0.0, name="seconds_per_token")

    def can_admit(
        self, priority: int, num_cached_tokens: int, reserved_sequences: int = 0, reserved_tokens: int = 0
    ) -> bool:
        """Any spare capacity admits a request of any size, or a large one would never be served.

        A request may wait behind `num_cached_tokens` more tokens, which beats recomputing those elsewhere.
        """
        if (
            self.free_sequences > reserved_sequences
            and self.free_tokens + num_cached_tokens > reserved_tokens
        ):
            return True
        threshold = self.preemption_threshold
        return threshold is not None and priority < threshold and not reserved_sequences


def get_sequence_limit(max_num_seqs: int) -> int:
    """A replica admits just enough beyond its batch to keep the batch full until the next request arrives."""
    return max_num_seqs + max(1, max_num_seqs // 16)


def get_waiting_token_limit(max_num_batched_tokens: int, free_kv_tokens: int, cost: StepCost) -> int:
    """Admit prompts that could start within two steps. On a slow device, still enough to amortize a step."""
    seconds = max(_MAX_WAITING_PREFILL_SECONDS, 4 * cost.per_step)
    computable_tokens = seconds / cost.per_token if cost.per_token else math.inf
    return math.ceil(min(2 * max_num_batched_tokens, free_kv_tokens, computable_tokens))


class LoadReport(msgspec.Struct):
    load: ReplicaLoad
    model_names: tuple[str, ...]
    # Newly cached. Every router receives them, whichever one sent the request.
    prefix_hashes: list[PrefixHash] = field(default_factory=list, name="prefix")


class Usage(msgspec.Struct, frozen=True, gc=False):
    """A finished request's token counts, as in its response's `usage`."""

    prompt_tokens: _Count
    cached_tokens: _Count  # included in `prompt_tokens`
    output_tokens: _Count


class ResumeLogHeader(msgspec.Struct):
    """The first JSON line of a resume log. Only servers parse the log."""

    fingerprint: str
    created: int
    seed: int  # for a request that has none


class ResumeLogEntry(msgspec.Struct, array_like=True):
    """Each later line: the tokens behind one chunk."""

    choice_index: _Count
    token_ids: list[int]
    cached_tokens: _Count | None = None  # only in a choice's first entry
    is_last: bool = False


class Frame(msgspec.Struct, gc=False):
    payload: bytearray  # bytes for the client, or a `LoadReport`
    metadata: bytearray  # resume log lines in a partial frame, and a MessagePack `Usage` in the final one
    status: int


def encode_frame(payload: bytes, metadata: bytes = b"", status: int = STATUS_PARTIAL) -> bytes:
    return _FRAME_HEADER.pack(status, len(payload), len(metadata)) + payload + metadata


def encode_final_frame(payload: bytes, usage: Usage) -> bytes:
    """Encode the frame that ends a successful response."""
    return encode_frame(payload, msgspec.msgpack.encode(usage), 200)


class FrameDecoder:
    """Splits a byte stream into frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Frame]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _FRAME_HEADER.size:
            status, payload_size, metadata_size = _FRAME_HEADER.unpack_from(buffer)
            payload_end = _FRAME_HEADER.size + payload_size
            if len(buffer) < (frame_end := payload_end + metadata_size):
                return
            frame = Frame(buffer[_FRAME_HEADER.size : payload_end], buffer[payload_end:frame_end], status)
            del buffer[:frame_end]
            yield frame
