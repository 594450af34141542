"""A sequence's state inside the engine."""

import hashlib
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

from pagetide.engine.kv_cache.block_hash import ExtraKey
from pagetide.protocol.engine import FinishReason, NewSequence, TokenLogprobs, TokenParams
from pagetide.protocol.executor import SampleRequest, ScheduledSequence, StateAccess


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    id: int
    params: TokenParams
    token_ids: list[int]  # the prompt, then the output
    priority: int = 0  # lower runs first
    cache_salt: str = ""
    noise_key: int = 0
    arrival_time: float = 0.0
    num_external_tokens: int = 0  # prompt tokens that a KV connector loaded

    num_prompt_tokens: int = field(init=False)
    max_num_tokens: int = field(init=False)  # the last output token is never computed
    num_resumed_tokens: int = 0  # output tokens that it arrived with
    queue_order: tuple[int, int] = (0, 0)  # priority, then arrival
    num_computed_tokens: int = 0  # whose KV is cached, or will be by a step in flight
    num_pending_tokens: int = 0  # that a step in flight is sampling, and `token_ids` lacks
    num_cached_tokens: int | None = None  # prefix cache hits at first admission
    admission_time: float | None = None
    block_hashes: list[bytes] = field(default_factory=list)  # memoized by the KV cache manager
    error: str | None = None  # fails it when its next token is sampled
    is_corrupted: bool = False  # the model returned NaN or infinite logits for it
    blocked_on: Future[Any] | None = None  # it cannot sample until this is done
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    next_logprob_position: int = 1  # the first prompt token has no logprob

    # While it runs.
    table_row: int | None = None
    is_new: bool = True  # no step has run it since it was admitted
    accepted_end: int = 0  # of the last accepted draft tokens, which a recurrent model computes again

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)
        self.max_num_tokens = self.num_prompt_tokens + self.params.max_tokens - 1

    @classmethod
    def from_request(cls, request: NewSequence, seed: int) -> Self:
        noise_key = hashlib.blake2b(f"{seed}/{request.choice}".encode(), digest_size=8).digest()
        sequence = cls(
            request.id,
            request.params,
            list(request.prompt_token_ids),
            request.priority,
            request.cache_salt,
            noise_key=int.from_bytes(noise_key),
            arrival_time=request.created_at,
            num_external_tokens=request.num_external_tokens,
            num_resumed_tokens=len(request.output_token_ids),
        )
        sequence.token_ids += request.output_token_ids  # it continues as a preempted sequence does
        return sequence

    @property
    def extra_keys(self) -> list[ExtraKey]:
        """What the block hashes cover besides token ids."""
        return [ExtraKey(0, b"cache_salt=" + self.cache_salt.encode(errors="surrogatepass"))]

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_tokens(self) -> int:
        """How many tokens must be computed before the next one is sampled."""
        return min(len(self.token_ids) + self.num_pending_tokens, self.max_num_tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def needs_prompt_logits(self) -> bool:
        return self.params.prompt_logprobs is not None and self.next_logprob_position < self.num_prompt_tokens

    @property
    def is_blocked(self) -> bool:
        return self.blocked_on is not None and not self.blocked_on.done()

    def defer_sampling(self, until: Future[Any]) -> None:
        """Undo the sampling that was just scheduled. The last token will be computed again."""
        self.num_computed_tokens -= 1
        self.num_pending_tokens -= 1
        self.blocked_on = until

    def append_token(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        self.num_pending_tokens -= 1
        if token_id in self.params.stop_token_ids:
            return "stop"
        return "length" if self.num_output_tokens == self.params.max_tokens else None

    def describe_chunk(
        self, start: int, end: int, state_access: StateAccess | None, *, do_sample: bool
    ) -> ScheduledSequence:
        assert self.table_row is not None
        needs_hidden_states = do_sample or self.params.prompt_logprobs is not None
        token_ids = self.token_ids[start:end]
        return ScheduledSequence(
            self.id,
            self.table_row,
            start,
            end,
            token_ids,
            self.is_new,
            do_sample,
            needs_hidden_states,
            (),
            state_access,
        )

    def create_sample_request(
        self, batch_index: int, draft_token_ids: tuple[int, ...] = (), grammar_bitmask: bytes | None = None
    ) -> SampleRequest:
        return SampleRequest(
            self.id,
            batch_index,
            self.params,
            self.noise_key,
            self.token_ids,
            self.num_prompt_tokens,
            draft_token_ids,
            grammar_bitmask,
        )
