"""Encodes a request's output in OpenAI's format, as one JSON body or as server-sent events."""

from abc import abstractmethod
from collections.abc import Container, Iterable, Sequence
from typing import Any, ClassVar

from msgspec import UNSET, UnsetType

from pagetide.api.dialect import ChoiceDelta, ResponseEncoder, count_usage, encode_json, take_deltas
from pagetide.api.openai import schemas
from pagetide.api.openai.requests import GenerationRequest
from pagetide.api.openai.schemas import (
    ChatChoice,
    ChatCompletion,
    Completion,
    CompletionChoice,
    Message,
    Usage,
)
from pagetide.outputs.events import ContentText, Delta, ToolCall, fold_events
from pagetide.outputs.logprobs import Logprobs, get_top_logprobs
from pagetide.outputs.processor import Choice
from pagetide.protocol.endpoints import SSE_DONE, encode_sse_event

_NO_TEXT = ContentText("")


def _build_usage(choices: Sequence[Choice]) -> Usage:
    usage = count_usage(choices)
    total_tokens = usage.prompt_tokens + usage.output_tokens
    details = schemas.PromptTokensDetails(usage.cached_tokens)
    return Usage(usage.prompt_tokens, usage.output_tokens, total_tokens, details)


class _OpenAIEncoder(ResponseEncoder[GenerationRequest]):
    """Completions and chat differ in object names, and in where the text and the logprobs go."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    response_type: ClassVar[type[Completion] | type[ChatCompletion]]

    def __init__(
        self, request_id: str, model_name: str, body: GenerationRequest, choices: list[Choice], created: int
    ) -> None:
        super().__init__(request_id, model_name, body, choices, created)
        self._id = f"{self.id_prefix}-{request_id}"
        self._object = self.chunk_object if body.stream else self.response_object
        self._is_streaming = body.stream
        self._returns_token_ids = body.return_token_ids
        self._includes_usage = body.stream_options.include_usage
        self._has_continuous_usage = self._includes_usage and body.stream_options.continuous_usage_stats
        params = choices[0].sequence.params
        self._num_top_logprobs = params.logprobs or 0
        self._has_prompt_logprobs = params.prompt_logprobs is not None
        self._has_logprobs = self._has_prompt_logprobs or params.logprobs is not None
        # A choice's first delta carries its echoed text, prompt logprobs and prompt token ids.
        has_prompt_fields = body.echo or self._has_prompt_logprobs or self._returns_token_ids
        self._choices_needing_prompt_fields = set(choices) if has_prompt_fields else set()
        self._needs_full_chunks = self._has_logprobs or self._has_continuous_usage or has_prompt_fields
        self._chunk_templates: dict[Choice, tuple[bytes, bytes]] = {}

    @property
    def is_expensive(self) -> bool:
        """True if the next call encodes the logprobs of an entire prompt or output."""
        if self._is_streaming:
            return self._has_prompt_logprobs and bool(self._choices_needing_prompt_fields)
        return self._has_logprobs

    def encode_response(self) -> bytes:
        return encode_json(self._build_response(take_deltas(self.choices), _build_usage(self.choices)))

    def encode_deltas(self, deltas: Iterable[ChoiceDelta]) -> bytes:
        usage = _build_usage(self.choices) if self._has_continuous_usage else UNSET
        events = []
        for choice, delta in deltas:
            first_event = delta.events[0] if delta.events else _NO_TEXT
            if (
                self._needs_full_chunks
                or delta.finish_reason
                or type(first_event) is not ContentText
                or len(delta.events) > 1
            ):
                events.append(encode_sse_event(encode_json(self._build_response([(choice, delta)], usage))))
            else:
                prefix, suffix = self._chunk_templates.get(choice) or self._create_chunk_template(choice)
                events += prefix, encode_json(first_event.text), suffix
        return b"".join(events)

    def encode_stream_end(self) -> bytes:
        if not self._includes_usage:
            return SSE_DONE
        return encode_sse_event(encode_json(self._build_response((), _build_usage(self.choices)))) + SSE_DONE

    def _create_chunk_template(self, choice: Choice) -> tuple[bytes, bytes]:
        """Most chunks differ only in their text, so the bytes around it are encoded once."""
        template = encode_sse_event(
            encode_json(self._build_response([(choice, Delta([ContentText("TEXT")], [], None))]))
        )
        prefix, _, suffix = template.rpartition(b'"TEXT"')
        self._chunk_templates[choice] = prefix, suffix
        return prefix, suffix

    def _build_response(self, deltas: Iterable[ChoiceDelta], usage: Usage | UnsetType = UNSET) -> Any:
        response: Any = self.response_type(self._id, self._object, self.created, self.model_name, [], usage)
        for choice, delta in deltas:
            if is_first := choice in self._choices_needing_prompt_fields:
                self._choices_needing_prompt_fields.remove(choice)
                delta.events.insert(0, ContentText(choice.echo))
            choice_body = self._build_choice(choice, delta)
            if is_first:
                self._add_prompt_fields(choice, response, choice_body)
            if self._returns_token_ids:
                choice_body.token_ids = delta.token_ids
            if delta.finish_reason and choice.stop_reason is not None:
                choice_body.stop_reason = choice.stop_reason
            response.choices.append(choice_body)
        return response

    def _set_prompt_fields(
        self,
        target: CompletionChoice | ChatCompletion,
        choice: Choice,
        logprobs: list[Logprobs | None] | None,
    ) -> None:
        if self._returns_token_ids:
            target.prompt_token_ids = choice.sequence.prompt_token_ids
        if logprobs is not None and self.body.prompt_logprobs is not None:
            target.prompt_logprobs = logprobs

    @abstractmethod
    def _build_choice(self, choice: Choice, delta: Delta) -> schemas.ChoiceBody: ...

    @abstractmethod
    def _add_prompt_fields(self, choice: Choice, response: Any, choice_body: Any) -> None: ...


class CompletionEncoder(_OpenAIEncoder):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"
    response_type = Completion

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._text_offsets = {choice: len(choice.echo) for choice in self.choices}

    def _build_choice(self, choice: Choice, delta: Delta) -> CompletionChoice:
        choice_body = CompletionChoice(
            choice.index, delta.finish_reason, UNSET, UNSET, fold_events(delta.events).text
        )
        if delta.logprobs is not None:
            choice_body.logprobs = schemas.CompletionLogprobs()
            self._text_offsets[choice] = self._append_logprobs(
                choice,
                choice_body.logprobs,
                delta.logprobs,
                self._text_offsets[choice],
                choice.skipped_token_ids,
            )
        return choice_body

    def _add_prompt_fields(self, choice: Choice, response: Completion, choice_body: CompletionChoice) -> None:
        logprobs = choice.take_prompt_logprobs()
        self._set_prompt_fields(choice_body, choice, logprobs)
        if self.body.echo and logprobs and (output_logprobs := choice_body.logprobs):
            tokenizer, token_ids = choice.tokenizer, choice.sequence.prompt_token_ids
            first_token = tokenizer.decode(token_ids[:1])
            choice_body.logprobs = echoed = schemas.CompletionLogprobs([first_token], [None], [None], [0])
            # Counted from the end: the echoed text lacks a BOS or a first space that the tokenizer added.
            start = len(choice.echo) - sum(map(tokenizer.count_token_characters, token_ids[1:]))
            self._append_logprobs(choice, echoed, filter(None, logprobs), start)
            for name in echoed.__struct_fields__:
                getattr(echoed, name).extend(getattr(output_logprobs, name))

    def _append_logprobs(
        self,
        choice: Choice,
        target: schemas.CompletionLogprobs,
        positions: Iterable[Logprobs],
        offset: int,
        skipped_token_ids: Container[int] = (),
    ) -> int:
        """Append to `target`, and return the text offset after the last token."""
        for position in positions:
            token_id, chosen = next(iter(position.items()))
            top_logprobs: dict[str, float] = {}
            for _, candidate in get_top_logprobs(position, self._num_top_logprobs):
                # Every partial UTF-8 sequence decodes to U+FFFD. The most likely one is kept.
                top_logprobs.setdefault(candidate.decoded_token, candidate.logprob)
            top_logprobs.setdefault(chosen.decoded_token, chosen.logprob)
            target.tokens.append(chosen.decoded_token)
            target.token_logprobs.append(chosen.logprob)
            target.top_logprobs.append(top_logprobs)
            target.text_offset.append(max(offset, 0))
            offset += (
                0 if token_id in skipped_token_ids else choice.tokenizer.count_token_characters(token_id)
            )
        return offset


class ChatEncoder(_OpenAIEncoder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    response_type = ChatCompletion

    def encode_stream_start(self) -> bytes:
        response, events = self._build_response(()), []
        for choice in self.choices:
            response.choices = [ChatChoice(choice.index, delta=Message("", "assistant"))]
            events.append(encode_sse_event(encode_json(response)))
        return b"".join(events)

    def _build_choice(self, choice: Choice, delta: Delta) -> ChatChoice:
        folded = fold_events(delta.events)
        message = Message(folded.text)
        if folded.reasoning or folded.tool_calls:
            message.content = folded.text or (UNSET if self._is_streaming else None)
            message.reasoning = folded.reasoning or UNSET
            message.tool_calls = [self._build_tool_call(call) for call in folded.tool_calls] or UNSET
        choice_body = ChatChoice(choice.index, delta.finish_reason)
        if self._is_streaming:
            choice_body.delta = message
        else:
            choice_body.message, message.role = message, "assistant"
        if delta.logprobs is not None:
            choice_body.logprobs = schemas.ChatLogprobs(
                [self._build_token_logprob(choice, logprobs) for logprobs in delta.logprobs]
            )
        return choice_body

    def _add_prompt_fields(self, choice: Choice, response: ChatCompletion, choice_body: ChatChoice) -> None:
        if choice.index == 0:  # The other choices have the same prompt.
            self._set_prompt_fields(response, choice, choice.take_prompt_logprobs())

    def _build_tool_call(self, call: ToolCall) -> schemas.ToolCall:
        function = schemas.FunctionCall(call.arguments, call.name)
        index = call.index if self._is_streaming else None
        return schemas.ToolCall(function, index, call.id, call.id and "function")

    def _build_token_logprob(self, choice: Choice, position: Logprobs) -> schemas.TokenLogprob:
        get_token_bytes = choice.tokenizer.get_token_bytes
        top_logprobs = [
            schemas.TopLogprob(candidate.decoded_token, candidate.logprob, tuple(get_token_bytes(token_id)))
            for token_id, candidate in get_top_logprobs(position, self._num_top_logprobs)
        ]
        token_id, chosen = next(iter(position.items()))
        return schemas.TokenLogprob(
            chosen.decoded_token, chosen.logprob, tuple(get_token_bytes(token_id)), top_logprobs
        )
