"""Decodes token ids to text, at once or incrementally."""

import functools
from collections.abc import Iterable

import tokenizers
from tokenizers.decoders import DecodeStream

# Byte-level BPE represents a printable byte by itself, and the other bytes by U+0100 onwards.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE_BYTES)))
}
_MAX_PENDING_TOKENS = 48


class TokenDecoder:
    """The decoding half of a tokenizer, shared by all sequences. inputs/tokenizer.py adds the other half."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        added_tokens = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(
            token_id
            for token_id, token in added_tokens.items()
            # The backend still skips a token of tokenizer.json whose `special` flag the config clears.
            if token.special or backend.decode([token_id]) != backend.decode([token_id], False)
        )
        # The tokens that a grammar must match by id: llguidance treats any added `<tag>` as special.
        self.tag_ids = {
            token.content: token_id for token_id, token in added_tokens.items() if token.content[:1] == "<"
        }
        self.decode_token = functools.cache(self._decode_token)
        self.get_token_bytes = functools.cache(self._get_token_bytes)
        # Output is decoded after this prefix, because SentencePiece strips the first token's leading space.
        self._prefix_ids = backend.encode("a", add_special_tokens=False).ids
        self._prefix_length = len(backend.decode(self._prefix_ids, skip_special_tokens=False))

    def decode(self, token_ids: list[int]) -> str:
        # Unlike `decode`, `decode_batch` releases the GIL.
        return self.backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def decode_continuation(self, token_ids: list[int]) -> str:
        text = self.backend.decode(self._prefix_ids + token_ids, skip_special_tokens=False)
        return text[self._prefix_length :]

    def create_stream(self) -> DecodeStream:
        return DecodeStream(ids=self._prefix_ids, skip_special_tokens=False)

    def get_token_string(self, token_id: int) -> str:
        """Return the vocabulary entry, or "" for an id that only the model's padded embedding has."""
        return self.backend.id_to_token(token_id) or ""

    def count_token_characters(self, token_id: int) -> int:
        """Count the characters whose first byte is in the token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.get_token_bytes(token_id))

    def _decode_token(self, token_id: int) -> str:
        return self.decode_continuation([token_id])

    def _get_token_bytes(self, token_id: int) -> bytes:
        """The result may be an incomplete UTF-8 sequence."""
        if "\ufffd" not in (text := self.decode_token(token_id)):
            return text.encode()
        token = self.get_token_string(token_id)
        if token.startswith("<0x"):  # SentencePiece's byte fallback
            return bytes.fromhex(token[3:-1])
        if _BYTE_BY_CHARACTER.keys() >= set(token):
            return bytes(_BYTE_BY_CHARACTER[character] for character in token)
        return text.encode()


class IncrementalDetokenizer:
    """Decodes one sequence. A character that spans several tokens is emitted when it is complete."""

    def __init__(
        self, decoder: TokenDecoder, *, skip_special_tokens: bool, kept_tags: Iterable[str] = ()
    ) -> None:
        self._decoder = decoder
        self.skipped_ids = decoder.special_ids if skip_special_tokens else frozenset()
        if kept_tags:
            self.skipped_ids -= {decoder.tag_ids.get(tag) for tag in kept_tags}
        self._stream = decoder.create_stream()
        self._pending_ids: list[int] = []
        self._emitted_length = 0  # characters of `_pending_ids` that were already emitted

    def add_token(self, token_id: int) -> str:
        if token_id in self.skipped_ids:
            return ""
        self._pending_ids.append(token_id)
        try:
            text = self._stream.step(self._decoder.backend, token_id)
        except Exception:  # With byte fallback, an invalid byte changes text that was already emitted.
            return self.flush()
        if text is None:
            return self._restart_stream() if len(self._pending_ids) == _MAX_PENDING_TOKENS else ""
        self._pending_ids.clear()
        return self._strip_emitted(text) if self._emitted_length else text

    def flush(self) -> str:
        """Return the pending text, with U+FFFD for bytes that are not valid UTF-8."""
        token_ids, self._pending_ids = self._pending_ids, []
        self._stream = self._decoder.create_stream()
        return self._strip_emitted(self._decoder.decode_continuation(token_ids))

    def _restart_stream(self) -> str:
        """Emit all but the last character, because the stream decodes every pending token at each step."""
        tail_ids = self._pending_ids[-3:]  # An incomplete character has at most three bytes.
        text = self.flush().removesuffix("\ufffd")
        self._emitted_length = len(self._decoder.decode_continuation(tail_ids).removesuffix("\ufffd"))
        return text + "".join(map(self.add_token, tail_ids))

    def _strip_emitted(self, text: str) -> str:
        length, self._emitted_length = self._emitted_length, max(0, self._emitted_length - len(text))
        return text[length:]
