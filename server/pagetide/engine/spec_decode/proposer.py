"""The interface of a source of draft tokens."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from pagetide.engine.sequence import Sequence


class DraftEstimate(NamedTuple):
    """What a proposer could draft for one sequence."""

    acceptance_probabilities: Iterable[float]  # of each token, given that the earlier ones are accepted
    num_uncomputed_tokens: int = 0  # that the proposer must prefill first


class Proposer(Protocol):
    @property
    def relative_cost(self) -> float:
        """The time to draft a token, divided by the time for the target model to decode it."""

    def reset_sequence(self, sequence: Sequence) -> None:
        """The sequence's table row and blocks are gone: it finished, or was admitted again."""

    def estimate_draft(self, sequence: Sequence) -> DraftEstimate | None:
        """Called at nearly every step, so it must be cheap."""

    def propose_drafts(self, draft_lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Drafts of at most these lengths, for sequences that were just estimated and have KV slots."""


class DecayingMean:
    """A mean of recent samples. It starts at a prior, and returns to it as the samples decay."""

    __slots__ = ("_count", "_decay_factor", "_prior_weight", "_total")

    def __init__(self, decay_factor: float, prior_weight: int = 4) -> None:
        self._decay_factor = decay_factor
        self._prior_weight = prior_weight  # in samples
        self._total = self._count = 0.0

    def add_samples(self, total: float, count: int = 1) -> None:
        self._total += total
        self._count += count

    def decay_samples(self) -> None:
        self._total *= self._decay_factor
        self._count *= self._decay_factor

    def get_mean(self, prior: float) -> float:
        return (self._total + self._prior_weight * prior) / (self._count + self._prior_weight)
