"""Prompt lookup: if a sequence's last tokens occurred before, drafts the tokens that followed them."""

from array import array
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from pagetide.engine.sequence import Sequence
from pagetide.engine.spec_decode.proposer import DecayingMean, DraftEstimate

MAX_CANDIDATES = 8  # earlier occurrences that a lookup compares, latest first
# The prior probability that a match of 1, 2, 3 to 4, 5 to 8, 9 to 16 or more tokens continues.
_PRIOR_ACCEPTANCE = (0.1, 0.3, 0.45, 0.65, 0.85, 0.93)
_DECAY_FACTOR = 0.98


class NgramProposer:
    relative_cost = 0.0

    def __init__(self, min_ngram: int, max_ngram: int) -> None:
        self._ngram_range = min_ngram, max_ngram
        self._indexes: WeakKeyDictionary[Sequence, _NgramIndex] = WeakKeyDictionary()

    def reset_sequence(self, sequence: Sequence) -> None:
        """The index depends only on the tokens."""

    def estimate_draft(self, sequence: Sequence) -> DraftEstimate | None:
        if (index := self._indexes.get(sequence)) is None:
            index = self._indexes[sequence] = _NgramIndex(sequence.token_ids, *self._ngram_range)
        index.index_new_tokens()
        return DraftEstimate(index.iterate_acceptance()) if index.match_length else None

    def propose_drafts(self, draft_lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {
            sequence: self._indexes[sequence].get_draft(length) for sequence, length in draft_lengths.items()
        }


class _NgramIndex:
    """A hash index of one growing list of tokens, and the match that it is following.

    Each prediction is checked against the next token, drafted or not, so estimates need no verification step.
    """

    def __init__(self, token_ids: list[int], min_ngram: int, max_ngram: int) -> None:
        self._token_ids, self._min_ngram, self._max_ngram = token_ids, min_ngram, max_ngram
        # Positions just after an n-gram. Those with equal hashes form a chain, which 0 terminates.
        self._last_position: dict[int, int] = {}
        self._previous_position = array("i", [0] * min(min_ngram, len(token_ids) + 1))
        ngrams = zip(*(token_ids[start:] for start in range(min_ngram)), strict=False)
        for position, key in enumerate(map(hash, ngrams), min_ngram):
            self._previous_position.append(self._last_position.get(key, 0))
            self._last_position[key] = position
        self._acceptance = [DecayingMean(_DECAY_FACTOR) for _ in _PRIOR_ACCEPTANCE]
        # The `match_length` tokens before `_match_end` equal the last ones.
        self.match_length, self._match_end = self._find_match(len(token_ids))

    def index_new_tokens(self) -> None:
        token_ids = self._token_ids
        for end in range(len(self._previous_position), len(token_ids) + 1):
            key = hash(tuple(token_ids[max(0, end - self._min_ngram) : end]))
            self._previous_position.append(self._last_position.get(key, 0))
            self._last_position[key] = end
            if self.match_length:
                continues = token_ids[self._match_end] == token_ids[end - 1]
                acceptance = self._acceptance[_get_bucket(self.match_length)]
                acceptance.decay_samples()
                acceptance.add_samples(continues)
                if continues:
                    self.match_length, self._match_end = self.match_length + 1, self._match_end + 1
                    continue
            self.match_length, self._match_end = self._find_match(end)

    def iterate_acceptance(self) -> Iterator[float]:
        match_length = self.match_length
        while True:
            bucket = _get_bucket(match_length)
            yield self._acceptance[bucket].get_mean(_PRIOR_ACCEPTANCE[bucket])
            match_length += 1

    def get_draft(self, length: int) -> list[int]:
        """A match that reaches the end of the sequence is a cycle, and repeats."""
        following = self._token_ids[self._match_end : self._match_end + length]
        return (following * -(-length // len(following)))[:length]

    def _find_match(self, end: int) -> tuple[int, int]:
        """The length and end of the longest earlier match for the tokens before `end`."""
        token_ids, best, position = self._token_ids, (0, 0), end
        for _ in range(MAX_CANDIDATES):
            if not (position := self._previous_position[position]):
                break
            length, max_length = 0, min(self._max_ngram, position)
            while length < max_length and token_ids[position - length - 1] == token_ids[end - length - 1]:
                length += 1
            best = max(best, (length, position))
        return best


def _get_bucket(match_length: int) -> int:
    return min((match_length - 1).bit_length(), len(_PRIOR_ACCEPTANCE) - 1)
