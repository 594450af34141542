"""Structured output: computes each sequence's grammar bitmask on other threads while the model runs.

A sequence whose mask is late skips the step, so a slow grammar delays no other sequence.
"""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pagetide.engine.sequence import Sequence
from pagetide.protocol.engine import GRAMMAR_ERROR_PREFIX, StructuredOutput
from pagetide.protocol.executor import ScheduledSequence, SchedulerOutput

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MASK_TIMEOUT = 0.003  # seconds that a step waits for masks

_tokenizer_lock = threading.Lock()


class StructuredOutputManager:
    def __init__(self, vocab_size: int, max_num_seqs: int) -> None:
        self._vocab_size = vocab_size
        # Up to two threads for each sequence, so that a cheap mask never queues behind an expensive one.
        self._threads = ThreadPoolExecutor(2 * max_num_seqs, "grammar")
        self._states: WeakKeyDictionary[Sequence, GrammarState] = WeakKeyDictionary()

    def start_masks(self, batch: SchedulerOutput, sequences: dict[int, Sequence]) -> None:
        """Start computing the masks that this step needs and no earlier step requested."""
        for scheduled, sequence, grammar in _iterate_constrained(batch, sequences):
            if (state := self._states.get(sequence)) is None:
                state = self._states[sequence] = GrammarState()
                output_token_ids = sequence.token_ids[sequence.num_prompt_tokens :]
                state.mask = self._threads.submit(
                    state.compile_grammar, grammar, self._vocab_size, output_token_ids, sequence.cache_salt
                )
            # One draft at a time, or an expensive grammar would occupy every thread.
            state.has_draft = bool(scheduled.draft_token_ids) and state.draft_masks.done()
            if state.has_draft:
                state.draft_masks = self._threads.submit(
                    state.compute_draft_masks, state.mask, scheduled.draft_token_ids
                )

    def accept_tokens(self, sequence: Sequence, token_ids: list[int]) -> None:
        if sequence.params.structured_output:
            state = self._states[sequence]
            state.mask = self._threads.submit(state.accept_tokens, token_ids.copy())

    def collect_masks(
        self, batch: SchedulerOutput, sequences: dict[int, Sequence]
    ) -> dict[Sequence, list[bytes | None]]:
        """For each constrained sequence, one mask for each position that it can sample in this step."""
        states = {
            sequence: self._states[sequence]
            for scheduled, sequence, _ in _iterate_constrained(batch, sequences)
            if scheduled.do_sample
        }
        if states:
            wait([state.last_future for state in states.values()], MASK_TIMEOUT)
        return {sequence: _get_ready_masks(sequence, state) for sequence, state in states.items()}


def _iterate_constrained(
    batch: SchedulerOutput, sequences: dict[int, Sequence]
) -> Iterator[tuple[ScheduledSequence, Sequence, StructuredOutput]]:
    for scheduled in batch.sequences:
        if (sequence := sequences.get(scheduled.sequence_id)) and sequence.params.structured_output:
            yield scheduled, sequence, sequence.params.structured_output


def _get_ready_masks(sequence: Sequence, state: "GrammarState") -> list[bytes | None]:
    if not state.mask.done():
        sequence.defer_sampling(until=state.mask)
        return []
    if error := state.mask.exception():
        sequence.error = f"{GRAMMAR_ERROR_PREFIX}{error}"
        return [None]
    if state.has_draft and state.draft_masks.done() and not state.draft_masks.exception():
        return [state.mask.result(), *state.draft_masks.result()]
    return [state.mask.result()]


class GrammarState:
    """One sequence's position in its grammar. A mask has one bit for each token."""

    mask: Future[bytes]
    _matcher: "LLMatcher"
    _tokenizer: "LLTokenizer"

    def __init__(self) -> None:
        # The mask after each draft token, for as long as the grammar allows the draft.
        self.draft_masks: Future[list[bytes]] = Future()
        self.draft_masks.set_result([])
        self.has_draft = False  # whether `draft_masks` is for the current step
        self._lock = threading.Lock()  # draft masks that came too late may still be computing

    @property
    def last_future(self) -> Future[Any]:
        return self.draft_masks if self.has_draft else self.mask

    def compile_grammar(
        self, grammar: StructuredOutput, vocab_size: int, output_token_ids: list[int], cache_salt: str
    ) -> bytes:
        with _tokenizer_lock:  # or a burst of first requests would each build one
            self._tokenizer = _load_tokenizer(grammar.tokenizer_file, grammar.end_token_ids, vocab_size)
        self._matcher = _compile_matcher(grammar.grammar, self._tokenizer, cache_salt).deep_copy()
        return self.accept_tokens(output_token_ids)

    def accept_tokens(self, token_ids: list[int]) -> bytes:
        with self._lock:
            return _compute_next_mask(self._matcher, token_ids, self._tokenizer)

    def compute_draft_masks(self, first_mask: Future[bytes], draft_token_ids: tuple[int, ...]) -> list[bytes]:
        masks = [first_mask.result()]
        with self._lock:
            matcher = self._matcher.deep_copy()
        for token_id in draft_token_ids:
            if not masks[-1][token_id // 8] >> token_id % 8 & 1:
                break
            masks.append(_compute_next_mask(matcher, [token_id], self._tokenizer))
        return masks[1:]


def _compute_next_mask(matcher: "LLMatcher", token_ids: list[int], tokenizer: "LLTokenizer") -> bytes:
    for token_id in token_ids:
        if not matcher.is_stopped():  # with `ignore_eos`, a sequence continues past its grammar's end
            matcher.consume_token(token_id)
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error().splitlines()[0])
    # llguidance tokenizes forced text like a prompt, which may normalize it or yield a special token.
    # The mask's only token then violates the grammar, so the text is tokenized greedily instead.
    forced_bytes = matcher.compute_ff_bytes()
    if forced_bytes and not matcher.validate_tokens([int.from_bytes(mask, "little").bit_length() - 1]):
        token_id, *_ = tokenizer.greedy_tokenize(forced_bytes.decode(errors="replace"))
        return (1 << token_id).to_bytes(len(mask), "little")
    return mask


@functools.lru_cache(maxsize=16)
def _compile_matcher(grammar: str, tokenizer: "LLTokenizer", cache_salt: str) -> "LLMatcher":
    """`cache_salt` is only part of the cache key, so that latency reveals no other tenant's grammar."""
    from llguidance import LLMatcher, LLParserLimits

    # Verbose errors would quote the output so far.
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


@functools.lru_cache(maxsize=2)
def _load_tokenizer(tokenizer_file: str, end_token_ids: tuple[int, ...], vocab_size: int) -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer(Path(tokenizer_file).read_text("utf-8-sig"), vocab_size, list(end_token_ids))
