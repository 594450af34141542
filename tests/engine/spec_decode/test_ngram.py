import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagetide.engine.sequence import Sequence
from pagetide.engine.spec_decode.ngram import NgramProposer
from pagetide.protocol.engine import TokenParams

pytestmark = pytest.mark.unit


def create_sequence(text):
    return Sequence(0, TokenParams(max_tokens=1000), list(text.encode()))


def get_draft(proposer, sequence, length=4):
    return (
        proposer.estimate_draft(sequence)
        and bytes(proposer.propose_drafts({sequence: length})[sequence]).decode()
    )


def test_longest_then_latest_match_is_drafted():
    assert get_draft(NgramProposer(2, 8), create_sequence("xab1234 ab5678 xab")) == "1234"
    assert get_draft(NgramProposer(2, 2), create_sequence("xab1234 ab5678 xab")) == "5678"
    assert get_draft(NgramProposer(4, 8), create_sequence("xab1234 ab5678-xab")) is None


def test_match_that_reaches_the_end_repeats():
    assert get_draft(NgramProposer(2, 8), create_sequence("abcab"), 7) == "cabcabc"


def test_acceptance_follows_the_sequences_history_without_drafting():
    def get_acceptance(output):
        proposer, sequence = NgramProposer(2, 8), create_sequence("ab0 cd0 ef0 gh0 ij0 kl0 mn0 ")
        proposer.estimate_draft(sequence)
        sequence.token_ids += output.encode()
        return next(proposer.estimate_draft(sequence).acceptance_probabilities)

    assert (
        get_acceptance("cd1ef2gh3ij4kl5-ab")
        < get_acceptance("-ab")
        < get_acceptance("-cd01ef02gh03ij04kl05-ab")
    )


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 4), st.lists(st.text("abc", min_size=1, max_size=6), min_size=1, max_size=12))
def test_draft_continues_an_earlier_occurrence_if_there_is_one(min_ngram, chunks):
    proposer, sequence, text = NgramProposer(min_ngram, 5), create_sequence(""), ""
    for chunk in chunks:
        text += chunk
        sequence.token_ids += chunk.encode()
        drafted, ending = get_draft(proposer, sequence, 1), text[-min_ngram:]
        assert bool(drafted) == (len(ending) == min_ngram and ending in text[:-1])
        assert not drafted or ending + drafted in text
