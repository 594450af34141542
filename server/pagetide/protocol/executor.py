"""The plain data between the scheduler and an executor.

A step has two calls: `execute_model(SchedulerOutput)`, then `sample_tokens(SamplingInput)`, which yields a
`ModelOutput`. Between them the engine reads the previous step's tokens, which penalties and grammars need.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from pagetide.protocol.engine import TokenLogprobs, TokenParams

LIVE_STATE_INDEX = 0


class StateAccess(NamedTuple):
    """The recurrent states that a chunk loads and stores, by their index in the sequence's table row."""

    load_index: int | None  # None starts from zeros
    is_repeated: bool = False  # the loaded state already includes the chunk's first token
    stores: tuple[tuple[int, int], ...] = ()  # (position, index): the state of the tokens before `position`


class ScheduledSequence(NamedTuple):
    """The positions [start, end) of one sequence that a step computes."""

    sequence_id: int
    table_row: int  # in the block tables
    start: int
    end: int
    token_ids: list[int]  # lacks the last one if the previous step sampled it and it is still on the device
    is_new: bool  # the sequence has just been admitted, with a new row and new blocks
    do_sample: bool  # `end` is the sequence's end, so a token is sampled
    needs_hidden_states: bool  # for sampling or for prompt logprobs
    draft_token_ids: tuple[int, ...] = ()  # the speculated tail of `token_ids`
    # None continues the live state, or zeros at position 0, and stores it before the draft tokens.
    state_access: StateAccess | None = None


class BlockTableUpdate(NamedTuple):
    group_index: int
    table_row: int
    first_column: int  # a logical block index, or a state index times the blocks of a state
    block_ids: list[int]


@dataclass(slots=True)
class SchedulerOutput:
    sequences: list[ScheduledSequence] = field(default_factory=list)  # in batch order
    block_table_updates: list[BlockTableUpdate] = field(default_factory=list)


class SampleRequest(NamedTuple):
    """One row of logits to sample from: the one after `token_ids` and `draft_token_ids`."""

    sequence_id: int
    batch_index: int  # of the hidden state
    params: TokenParams
    noise_key: int
    token_ids: list[int]  # the prompt, then the output. Valid only during the call
    num_prompt_tokens: int
    draft_token_ids: tuple[int, ...] = ()
    grammar_bitmask: bytes | None = None  # one bit for each allowed token

    @property
    def position(self) -> int:
        return len(self.token_ids) + len(self.draft_token_ids)


class PromptLogprobsRequest(NamedTuple):
    sequence_id: int
    batch_index: int  # of the hidden state that predicts the first target
    target_token_ids: list[int]
    num_top: int


@dataclass(slots=True)
class SamplingInput:
    samples: list[SampleRequest] = field(default_factory=list)  # by ascending `batch_index`
    prompt_logprobs: list[PromptLogprobsRequest] = field(default_factory=list)
    finished_ids: list[int] = field(default_factory=list)  # sequences whose sampler state can be dropped


@dataclass(slots=True)
class SampledTokens:
    """A sequence's accepted draft tokens, and then one more."""

    sequence_id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # empty unless requested
    has_finite_logits: bool = True


@dataclass(slots=True)
class ModelOutput:
    sampled: list[SampledTokens] = field(default_factory=list)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # by sequence id
