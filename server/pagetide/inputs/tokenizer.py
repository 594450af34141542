"""Loads a model's tokenizer, and encodes text to token ids."""

import functools
import tempfile
import threading
import weakref
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path

import tokenizers

from pagetide.errors import InvalidRequestError, StartupError
from pagetide.inputs.model_files import read_text
from pagetide.inputs.tokenizer_config import CONFIG_FILES, configure_tokenizer, read_tokenizer_config
from pagetide.outputs.detokenizer import TokenDecoder

# Longer texts are encoded one at a time, because encoding takes up to 300 bytes of memory per character.
_MAX_CONCURRENT_TEXT_LENGTH = 2**20
_CHUNK_LENGTH = 2**16
_CHARACTERS_PER_TOKEN = 6  # a high estimate, so that a prompt that fits is rarely encoded twice


class Tokenizer(TokenDecoder):
    def __init__(self, directory: Path) -> None:
        path = directory / "tokenizer.json"
        if not path.exists():
            raise StartupError(f"{directory} has no tokenizer.json: set --tokenizer to a model that has one.")
        source = read_text(path)
        try:
            stored = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # tokenizers raises no more specific type.
            raise StartupError(f"{path} is not a tokenizer ({error}): download it again.") from None
        stored_tokens = _list_added_tokens(stored)
        try:
            self.config = read_tokenizer_config(directory)
            backend, self.special_tokens_map = configure_tokenizer(
                stored, directory, self.config, is_byte_level='"ByteLevel"' in source
            )
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StartupError(
                f"The tokenizer's configuration in {directory} is malformed ({error!r}): "
                f"check {', '.join(CONFIG_FILES)}."
            ) from None
        super().__init__(backend)
        self.files = [path, *(directory / name for name in CONFIG_FILES)]  # Not all of them need exist.
        self._has_stored_tokens = _list_added_tokens(backend) == stored_tokens
        self._long_text_lock = threading.Lock()

    @functools.cached_property
    def path(self) -> Path:
        """A tokenizer.json with all added tokens, from which the engine process compiles grammars."""
        if self._has_stored_tokens:
            return self.files[0]
        directory = tempfile.TemporaryDirectory(prefix="pagetide-tokenizer-")
        weakref.finalize(self, directory.cleanup)
        path = Path(directory.name, "tokenizer.json")
        self.backend.save(str(path), pretty=False)
        return path

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"The prompt is not valid Unicode: {error}.", "prompt") from None
        with self._long_text_lock if len(text) > _MAX_CONCURRENT_TEXT_LENGTH else nullcontext():
            # Unlike `encode`, `encode_batch_fast` releases the GIL and computes no offsets.
            return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def is_far_over_limit(self, text: str, max_tokens: int) -> bool:
        """Return whether `text` has far more than `max_tokens` tokens, in O(max_tokens) time."""
        if len(text) <= max(_CHUNK_LENGTH, _CHARACTERS_PER_TOKEN * max_tokens):
            return False
        chunks = (text[start : start + _CHUNK_LENGTH] for start in range(0, len(text), _CHUNK_LENGTH))
        totals = accumulate(len(self.encode(chunk, add_special_tokens=False)) for chunk in chunks)
        return any(total > 2 * max_tokens for total in totals)  # Each chunk boundary may add a few tokens.


def _list_added_tokens(backend: tokenizers.Tokenizer) -> set[tuple[int, str, bool]]:
    added_tokens = backend.get_added_tokens_decoder()
    return {(token_id, token.content, token.special) for token_id, token in added_tokens.items()}
