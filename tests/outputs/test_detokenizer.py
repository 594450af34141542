import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagetide.inputs.tokenizer import Tokenizer
from pagetide.outputs.detokenizer import IncrementalDetokenizer
from tests.support.tagged_model import write_sentencepiece_tokenizer

deterministic = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(write_sentencepiece_tokenizer(tmp_path_factory.mktemp("sentencepiece")))


def decode_incrementally(tokenizer, token_ids):
    detokenizer = IncrementalDetokenizer(tokenizer, skip_special_tokens=True)
    return [*map(detokenizer.add_token, token_ids), detokenizer.flush()]


@deterministic
@given(st.lists(st.integers(0, 280) | st.integers(0, 49151), max_size=30))
def test_incremental_decoding_equals_batch_decoding(tokenizer, token_ids):
    assert "".join(decode_incrementally(tokenizer, token_ids)) == tokenizer.backend.decode(token_ids)


def test_run_of_incomplete_characters_is_emitted_without_loss(tokenizer):
    incomplete_ids = [
        token_id for token_id in range(49152) if tokenizer.decode_token(token_id).endswith("\ufffd")
    ]
    token_ids = random.Random(0).choices(incomplete_ids, k=20_000) + 100 * incomplete_ids[-1:]
    *chunks, last = decode_incrementally(tokenizer, token_ids)
    assert "".join(chunks) + last == tokenizer.backend.decode(token_ids)
    assert all(any(chunks[start : start + 48]) for start in range(len(chunks) - 48))


def test_character_is_emitted_when_complete(tokenizer):
    assert decode_incrementally(tokenizer, tokenizer.encode(" 😀", add_special_tokens=False)) == [
        "",
        " 😀",
        "",
    ]


@deterministic
@given(st.text("a é😀b", min_size=1))
def test_sentencepiece_keeps_the_first_space_and_long_prompts(sentencepiece, text):
    token_ids = sentencepiece.encode(text, add_special_tokens=False)
    assert "".join(decode_incrementally(sentencepiece, token_ids)) == " " + text


@deterministic
@given(st.text(min_size=1).filter(lambda text: "▁" not in text and "s>" not in text))
def test_token_bytes_concatenate_to_the_text(tokenizer, sentencepiece, text):
    token_ids = sentencepiece.encode(text, add_special_tokens=False)
    assert b"".join(map(sentencepiece.get_token_bytes, token_ids)) == f" {text}".encode()
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(tokenizer.get_token_bytes, token_ids)).decode(errors="replace") == tokenizer.decode(
        token_ids
    )


def test_invalid_byte_does_not_replace_preceding_bytes(sentencepiece):
    assert "".join(decode_incrementally(sentencepiece, [*"é".encode(), 0xFF, 258, 258])) == "é\ufffd a a"
