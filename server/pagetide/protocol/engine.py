"""What goes into the engine and what comes out: plain data, with token ids and no text."""

import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "error"]

GRAMMAR_ERROR_PREFIX = "The grammar failed: "  # marks a `SequenceOutput.error` that the request caused


@dataclass(frozen=True, slots=True)
class StructuredOutput:
    """A grammar that the whole output follows."""

    grammar: str  # in llguidance's form
    tokenizer_file: str  # the path of the tokenizer.json that decodes the tokens
    end_token_ids: tuple[int, ...]  # allowed wherever the grammar may end; at least one


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenParams:
    """How to sample a sequence's tokens, with every default resolved and every value checked."""

    max_tokens: int  # at least 1; the prompt and these fit in `max_model_len`
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    seed: int | None = None  # the engine picks one for a sequence that has none
    stop_token_ids: frozenset[int] = frozenset()  # the model's end-of-sequence ids among them
    min_tokens: int = 0  # stop tokens are suppressed until this many are generated
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    structured_output: StructuredOutput | None = None
    # How many top logprobs to report for each output or prompt token. None reports no logprobs.
    logprobs: int | None = None
    prompt_logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class NewSequence:
    """One choice of one prompt."""

    id: int  # unique for the engine's life
    prompt_token_ids: list[int]
    params: TokenParams
    choice: int = 0  # the choices of one prompt share a seed and differ in this
    priority: int = 0  # lower runs first
    cache_salt: str = ""  # only sequences with the same salt share cached blocks
    output_token_ids: list[int] = field(default_factory=list)  # that another engine already generated
    kv_transfer_params: str = ""  # opaque: tells the KV connector where to load the prompt's blocks from
    num_external_tokens: int = 0  # loaded by a KV connector: in the prefix cache, but not counted as hits
    # Queue time includes the wait for the step in flight. Processes share this clock.
    created_at: float = field(default_factory=time.monotonic)


class TokenLogprobs(NamedTuple):
    """The model's own log-probabilities at one position, before penalties, filters and temperature."""

    logprob: float
    rank: int  # 1 for the most probable
    top_ids: list[int]  # most probable first
    top_logprobs: list[float]


@dataclass(slots=True)
class SequenceOutput:
    """What a step added to a sequence. An aborted sequence gets no more of these."""

    id: int
    token_ids: list[int]  # a stop token is included
    finish_reason: FinishReason | None = None
    error: str | None = None  # says why, when the finish reason is "error"
    # Set on a sequence's first output only.
    cached_tokens: int | None = None
    queue_seconds: float | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # one for each prompt token but the first
    # One for each of `token_ids`, if requested.
    logprobs: list[TokenLogprobs] | None = None


class StepCost(NamedTuple):
    """The fitted seconds that a step takes: the replica's measured capacity."""

    per_step: float = 0.0
    per_token: float = 0.0
    per_kv_token: float = 0.0
    per_attention_pair: float = 0.0
    per_sequence: float = 0.0  # for its logits, and any recurrent state
    per_all_experts: float = 0.0  # to read every expert once. A step pays for the fraction that is active
    expert_ratio: float = 0.0  # not a time: see `estimate_active_experts`


def estimate_active_experts(num_tokens: float, expert_ratio: float) -> float:
    """The fraction of experts that a step reads, if a token selects each at a rate of `expert_ratio`."""
    return 1 - (1 - expert_ratio) ** num_tokens


@dataclass(slots=True)
class TransferStats:
    """Totals of the KV connector's loads. The last three count only those that succeeded."""

    num_succeeded: int = 0
    num_failed: int = 0
    num_tokens: int = 0
    num_bytes: int = 0
    wait_seconds: float = 0.0


@dataclass(slots=True)
class EngineStats:
    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0  # 0 to 1; cached blocks that no sequence holds are free
    num_waiting_tokens: int = 0
    num_prefill_tokens: int = 0  # of running sequences' prompts, still to be computed
    step_cost: StepCost = field(default_factory=StepCost)
    expert_seconds: float = 0.0  # the part of `busy_seconds` that the cost model ascribes to reading experts
    # Totals since the start.
    busy_seconds: float = 0.0
    num_preemptions: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_corrupted: int = 0  # sequences that failed on non-finite logits
    transfers: TransferStats = field(default_factory=TransferStats)


@dataclass(slots=True)
class StepResult:
    outputs: list[SequenceOutput] = field(default_factory=list)
    num_batched_tokens: int = 0


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """The sizes that the engine resolved from the model and the device."""

    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int  # in the pool that all KV cache groups share
    kv_capacity_tokens: int = 0  # that the pool holds in sequences of a typical length
    kv_cache_dtype: str = ""  # "fp8", or `dtype`
