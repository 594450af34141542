"""Stream resumption: what another server needs to continue a stream, and which servers can."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import msgspec

from pagetide.api.dialect import ChoiceDelta, ResponseEncoder, take_deltas
from pagetide.config.engine import EngineConfig
from pagetide.http.errors import ApiError
from pagetide.inputs.processor import InputProcessor, TextAssets
from pagetide.models.shards import find_shards
from pagetide.outputs.processor import Choice
from pagetide.protocol.engine import EngineInfo, SequenceOutput, TokenLogprobs
from pagetide.protocol.router import ResumeLogEntry, ResumeLogHeader

_PLACEHOLDER_LOGPROBS = TokenLogprobs(0.0, 1, [], [])  # The client already has the real values.

_encode_lines = msgspec.json.Encoder().encode_lines
_decode_entries = msgspec.json.Decoder(ResumeLogEntry).decode_lines


class ResumeLog:
    """JSON lines: a header, and then the token ids behind each chunk that the client has received.

    Replaying them through the output path restores the state of the detokenizer, the stop strings, the
    parsers and the response encoder, so none of those needs to be serializable.
    """

    def __init__(self, lines: bytes, new_header: ResumeLogHeader, input_processor: InputProcessor) -> None:
        """`lines` is empty for a new stream, which gets `new_header`."""
        self.is_resumed = bool(lines)
        header_line, _, self._entry_lines = lines.partition(b"\n")
        self.header = msgspec.json.decode(header_line, type=ResumeLogHeader) if lines else new_header
        self._unsent_header = b"" if lines else _encode_lines([new_header])
        self._input_processor = input_processor
        self._started_choices: set[Choice] = set()

    def encode_entries(self, deltas: Iterable[ChoiceDelta]) -> bytes:
        """Return the lines that `deltas` append to the log."""
        entries = []
        for choice, delta in deltas:
            cached_tokens = None if choice in self._started_choices else choice.cached_tokens
            self._started_choices.add(choice)
            is_last = delta.finish_reason is not None
            entries.append(ResumeLogEntry(choice.index, delta.token_ids, cached_tokens, is_last))
        header_line, self._unsent_header = self._unsent_header, b""
        return header_line + _encode_lines(entries)

    def replay(self, encoder: ResponseEncoder) -> list[Choice]:
        """Advance `encoder` and its choices to the end of the log. Return the unfinished choices, seeded."""
        choices = encoder.choices
        output_token_ids: list[list[int]] = [[] for _ in choices]
        for entry in _decode_entries(self._entry_lines):
            if entry.choice_index >= len(choices) or choices[entry.choice_index].finish_reason:
                raise ApiError(
                    400, f"The resume log does not match the request at choice {entry.choice_index}."
                )
            self._input_processor.check_vocabulary(entry.token_ids, "the resume log")
            choice = choices[entry.choice_index]
            output = SequenceOutput(choice.sequence.id, entry.token_ids, "length" if entry.is_last else None)
            output.cached_tokens = entry.cached_tokens
            output.logprobs = [_PLACEHOLDER_LOGPROBS] * len(entry.token_ids)
            choice.add_output(output)
            encoder.encode_deltas(take_deltas([choice]))
            output_token_ids[entry.choice_index] += entry.token_ids
            self._started_choices.add(choice)
        unfinished = [choice for choice in choices if not choice.finish_reason]
        if not unfinished or any(
            choice.num_tokens >= choice.sequence.params.max_tokens for choice in unfinished
        ):
            raise ApiError(400, "The stream cannot be resumed: it has reached max_tokens on this server.")
        for choice in unfinished:
            params = choice.sequence.params
            if params.seed is None:
                params = replace(params, seed=self.header.seed + choice.index)
            if choice in self._started_choices:
                params = replace(params, prompt_logprobs=None)
            choice.sequence = replace(
                choice.sequence, params=params, output_token_ids=output_token_ids[choice.index]
            )
        return unfinished


def compute_fingerprint(model_directory: Path, config: EngineConfig, text: TextAssets) -> str:
    """Hash what determines a server's output. A stream resumes only on a server with the same fingerprint.

    It covers file contents, because the same path can hold other weights later.
    """
    weight_paths = find_shards(model_directory) if config.load_format != "dummy" else []
    paths = [*weight_paths, model_directory / "config.json", *text.tokenizer.files]
    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(_hash_file, filter(Path.is_file, paths)))
    parts = [version("pagetide"), digests, config.quantization, text.fingerprint_fields]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def extend_fingerprint(fingerprint: str, info: EngineInfo) -> str:
    """Append the dtypes, which are known only once the engine has started."""
    return "/".join([fingerprint, *dict.fromkeys([info.dtype, info.kv_cache_dtype])])


def _hash_file(path: Path) -> str:
    if (blob := path.resolve()).parent.name == "blobs" and len(blob.name) == 64:
        return blob.name  # The Hub's cache names a large file by its SHA-256.
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
