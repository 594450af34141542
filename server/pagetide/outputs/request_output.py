"""The results of `LLM.generate` and `LLM.chat`."""

from dataclasses import dataclass
from typing import Self

from pagetide.outputs.events import ToolCall, fold_events
from pagetide.outputs.logprobs import Logprobs
from pagetide.outputs.processor import Choice


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: str | int | None
    logprobs: list[Logprobs] | None
    cumulative_logprob: float | None
    reasoning: str | None
    tool_calls: list[ToolCall]
    error: str | None = None  # set when `finish_reason` is "error"

    @classmethod
    def from_choice(cls, choice: Choice) -> Self:
        delta = choice.take_delta()
        folded = fold_events(delta.events)
        cumulative_logprob = None
        if delta.logprobs is not None:
            cumulative_logprob = sum(
                position[token_id].logprob
                for token_id, position in zip(delta.token_ids, delta.logprobs, strict=True)
            )
        return cls(
            index=choice.index,
            text=folded.text,
            token_ids=delta.token_ids,
            finish_reason=delta.finish_reason,
            stop_reason=choice.stop_reason,
            logprobs=delta.logprobs,
            cumulative_logprob=cumulative_logprob,
            reasoning=folded.reasoning or None,
            tool_calls=folded.tool_calls,
            error=choice.error,
        )


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True

    @property
    def error(self) -> str | None:
        """The error of the first choice that failed, or None."""
        return next((output.error for output in self.outputs if output.error), None)

    @classmethod
    def from_choices(cls, prompt: str | list[int], choices: list[Choice]) -> Self:
        first = choices[0]
        return cls(
            request_id=str(first.sequence.id),
            prompt=prompt if isinstance(prompt, str) else None,
            prompt_token_ids=first.sequence.prompt_token_ids,
            prompt_logprobs=first.take_prompt_logprobs(),
            outputs=[CompletionOutput.from_choice(choice) for choice in choices],
            num_cached_tokens=first.cached_tokens,
        )
