"""The base classes that an API dialect implements for each entry of `pagetide.protocol.endpoints`.

| Endpoint | `body_type` | `response_encoder` |
|---|---|---|
| Generates | `GenerationBody` | `ResponseEncoder` |
| Does not use the engine | `RequestBody` | `ImmediateResponse` |
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import msgspec
from pydantic import BaseModel, ConfigDict, Field

from pagetide.http.auth import MAX_CACHE_SALT_LENGTH
from pagetide.inputs.processor import InputProcessor
from pagetide.outputs.events import Delta
from pagetide.outputs.processor import Choice
from pagetide.protocol.router import Usage

type ChoiceDelta = tuple[Choice, Delta]

encode_json = msgspec.json.Encoder().encode


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None

    @property
    def is_cheap(self) -> bool:
        """Whether, if the body is small, it can be processed on the event loop."""
        return True

    @property
    def may_need_grammar(self) -> bool:
        return False


class GenerationBody(RequestBody):
    stream: bool = False
    # Every dialect has this field, because a router appends it to scope the cache to a tenant.
    cache_salt: str = Field(default="", max_length=MAX_CACHE_SALT_LENGTH)

    @abstractmethod
    def create_choices(self, input_processor: InputProcessor) -> list[Choice]:
        """Validate and tokenize the request. The choices' sampling parameters must include `cache_salt`."""


class ImmediateResponse(msgspec.Struct):
    @classmethod
    def from_request(cls, body: Any, input_processor: InputProcessor) -> Self:
        raise NotImplementedError


class ResponseEncoder[Body: GenerationBody](ABC):
    """Encodes one request's output, as one JSON body or as server-sent events.

    To resume a stream, another server replays its deltas through `encode_deltas` and discards the result.
    An encoder's state must therefore depend only on its arguments and on those deltas.
    """

    response_type: ClassVar[type[msgspec.Struct]]  # The schema of the non-streaming response.

    def __init__(
        self, request_id: str, model_name: str, body: Body, choices: list[Choice], created: int
    ) -> None:
        self.request_id = request_id
        self.model_name = model_name
        self.body = body
        self.choices = choices
        self.created = created

    @property
    def is_expensive(self) -> bool:
        """Whether the next `encode_response` or `encode_deltas` call must run off the event loop."""
        return False

    @abstractmethod
    def encode_response(self) -> bytes:
        """Return the non-streaming response, once every choice has finished."""

    def encode_stream_start(self) -> bytes:
        return b""

    @abstractmethod
    def encode_deltas(self, deltas: Iterable[ChoiceDelta]) -> bytes: ...

    @abstractmethod
    def encode_stream_end(self) -> bytes:
        """Return the last events of a successful stream. The `ErrorEncoder` ends a failed one."""


def take_deltas(choices: Iterable[Choice]) -> list[ChoiceDelta]:
    return [(choice, choice.take_delta()) for choice in choices]


def count_usage(choices: Sequence[Choice]) -> Usage:
    first_choices = [choice for choice in choices if choice.sequence.choice == 0]  # A prompt counts once.
    return Usage(
        prompt_tokens=sum(len(choice.sequence.prompt_token_ids) for choice in first_choices),
        cached_tokens=sum(choice.cached_tokens for choice in first_choices),
        output_tokens=sum(choice.num_tokens for choice in choices),
    )
