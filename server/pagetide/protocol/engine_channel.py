"""The messages between the API process and the engine process, over a socket pair. See framing.py.

The API process sends `LoadModel`, then `StartConnector`, and receives a `StartupResult`. From then on it
sends `Commands`, and receives an `Update` after each iteration of the engine's loop.
"""

import pickle

import msgspec

from pagetide.config.engine import EngineConfig
from pagetide.config.kv_transfer import KVTransferConfig
from pagetide.protocol.engine import EngineInfo, EngineStats, NewSequence, StepResult


class LoadModel(msgspec.Struct):
    engine_config: EngineConfig
    kv_transfer_config: KVTransferConfig


class StartConnector(msgspec.Struct):
    """A separate message, because the fingerprint is computed while the model loads."""

    fingerprint: str


class StartupResult(msgspec.Struct):
    outcome: EngineInfo | str  # A string is an encoded `StartupError`.
    kv_transfer_params: str = ""  # See `KVConnector.kv_transfer_params`.


class Commands(msgspec.Struct, array_like=True):
    add: list[bytes] = []  # one `serialize_request` for each request
    abort: list[int] = []  # sequence ids


class Update(msgspec.Struct, array_like=True):
    step: StepResult
    stats: EngineStats
    num_new_requests: int  # received since the previous update


def serialize_request(sequences: list[NewSequence]) -> bytes:
    """Unlike MessagePack, pickle writes the prompt and the grammar that many sequences share only once."""
    return pickle.dumps(sequences)


def deserialize_request(data: bytes) -> list[NewSequence]:
    """Pickle is safe here: no other process can reach the socket pair."""
    return pickle.loads(data)
