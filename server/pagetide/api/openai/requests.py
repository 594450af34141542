"""Request bodies. Each field is supported, known to have no effect, or rejected by name."""

from abc import abstractmethod
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from pagetide.api.dialect import GenerationBody, RequestBody
from pagetide.errors import InvalidRequestError
from pagetide.inputs.chat import ChatOptions, get_assistant_prefix
from pagetide.inputs.processor import InputProcessor, Prompt
from pagetide.outputs.processor import Choice
from pagetide.sampling_params import SamplingParams, StructuredOutputsParams, build_union_validator

MAX_SEQUENCES = 4096  # Prompts times `n`.
MAX_MESSAGES = 16384
MAX_ECHO_LENGTH = 2**24
MAX_PROMPT_LOGPROBS = 2**20  # Values in one response.

_MAX_CHEAP_MESSAGES = 16  # Some chat templates take quadratic time.

_IGNORED_FIELDS = {
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}

# Unsupported fields that many clients always send, and the values for which they have no effect.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
}

_TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


def _is_ignored(name: str, value: Any) -> bool:
    return name in _IGNORED_FIELDS or value in _NO_OP_VALUES.get(name, ())


def _document_ignored_fields(schema: dict[str, Any], body_type: type[BaseModel]) -> None:
    """Extend the JSON schema with what `_drop_ignored_fields` accepts."""
    null_schema = {"type": "null"}
    properties = schema["properties"]
    for name, field_schema in properties.items():
        if name not in schema.get("required", ()) and null_schema not in field_schema.get("anyOf", ()):
            properties[name] = {"anyOf": [field_schema, null_schema]}
    for name, values in (dict.fromkeys(sorted(_IGNORED_FIELDS), ()) | _NO_OP_VALUES).items():
        if name not in body_type.model_fields:
            properties[name] = {"description": "Has no effect"} | (
                {"enum": [*values, None]} if values else {}
            )
    schema["additionalProperties"] = null_schema


class OpenAIBody(RequestBody):
    model_config = ConfigDict(json_schema_extra=_document_ignored_fields)

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        kept_fields, known_fields = {}, cls.model_fields
        for name, value in body.items():
            # `logprobs: false` would be coerced to 0, which requests the sampled token's logprob.
            if value is None or (name == "logprobs" and value is False):
                continue
            if name in known_fields:
                kept_fields[name] = value
            elif not _is_ignored(name, value):
                raise InvalidRequestError(f"{name:.80} is not supported.", name[:80])
        return kept_fields


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class JsonSchemaFormat(BaseModel):
    json_schema: dict[str, Any] = Field(default={}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def to_structured_outputs(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if not self.json_schema or not self.json_schema.model_fields_set:
            raise InvalidRequestError("response_format needs json_schema.schema.", "response_format")
        return {"json": self.json_schema.json_schema}


class GenerationRequest(SamplingParams, OpenAIBody, GenerationBody):
    model_config = ConfigDict(validate_assignment=False)

    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    echo: bool = False
    response_format: ResponseFormat | None = None
    guided_json: str | dict[str, Any] | None = Field(default=None, description="structured_outputs.json")
    guided_regex: str | None = Field(default=None, description="structured_outputs.regex")
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = Field(default=None, min_length=1)
    guided_grammar: str | None = Field(default=None, description="structured_outputs.grammar")

    @property
    def is_cheap(self) -> bool:
        return self.n == 1

    @property
    def may_need_grammar(self) -> bool:
        return bool(self._structured_output_fields)

    @property
    def structured_output_field(self) -> str:
        return next(iter(self._structured_output_fields))

    def create_choices(self, input_processor: InputProcessor) -> list[Choice]:
        choices = self._create_choices(input_processor)
        if (num_top := choices[0].sequence.params.prompt_logprobs) is not None:
            num_logprobs = (num_top + 1) * sum(len(choice.sequence.prompt_token_ids) for choice in choices)
            if num_logprobs > MAX_PROMPT_LOGPROBS:
                raise InvalidRequestError(
                    f"The response would have {num_logprobs} prompt logprobs (limit {MAX_PROMPT_LOGPROBS}): "
                    "send fewer prompts at once.",
                    "prompt_logprobs",
                )
        if sum(len(choice.echo) for choice in choices) > MAX_ECHO_LENGTH:
            raise InvalidRequestError(f"A response may echo at most {MAX_ECHO_LENGTH} characters.", "echo")
        return choices

    @abstractmethod
    def _create_choices(self, input_processor: InputProcessor) -> list[Choice]: ...

    def _build_sampling_params(self, **overrides: Any) -> SamplingParams:
        if len(fields := self._structured_output_fields) > 1:
            raise InvalidRequestError(
                f"Give only one of {' and '.join(fields)}.", self.structured_output_field
            )
        if fields:
            overrides["structured_outputs"] = StructuredOutputsParams.model_validate(*fields.values())
        return self.model_copy(update=overrides)

    @cached_property
    def _structured_output_fields(self) -> dict[str, Any]:
        """Each field that requests structured output, converted to the format of `structured_outputs`."""
        fields: dict[str, Any] = {
            f"guided_{format_name}": {format_name: value}
            for format_name in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{format_name}")) is not None
        }
        if self.response_format and (params := self.response_format.to_structured_outputs()):
            fields["response_format"] = params
        if self.structured_outputs:
            fields["structured_outputs"] = self.structured_outputs
        return fields


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        str
        | _TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[_TokenIds], Field(fail_fast=True)],
        build_union_validator("a string, a list of token ids, or a list of either"),
    ]
    max_tokens: int | None = Field(default=16, ge=0, description="0 needs echo")
    add_special_tokens: bool = True

    @property
    def is_cheap(self) -> bool:
        return super().is_cheap and len(self._prompts) == 1

    @property
    def _prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]

    def _create_choices(self, input_processor: InputProcessor) -> list[Choice]:
        prompts = self._prompts
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise InvalidRequestError(
                f"Prompts times n is {len(prompts) * self.n}, and may be at most {MAX_SEQUENCES}.", "prompt"
            )
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequestError("max_tokens must be at least 1, unless echo is true.", "max_tokens")
        params = self._build_sampling_params()
        if self.echo and self.logprobs is not None:
            params.prompt_logprobs = max(self.logprobs, self.prompt_logprobs or 0)
        choices = input_processor.prepare_choices(prompts, params, add_special_tokens=self.add_special_tokens)
        if self.echo:
            for start, text in zip(range(0, len(choices), self.n), prompts, strict=True):
                if not isinstance(text, str) or self.truncate_prompt_tokens:
                    text = input_processor.text.tokenizer.decode(choices[start].sequence.prompt_token_ids)
                for choice in choices[start : start + self.n]:
                    choice.echo = text
        return choices


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")  # The template can read `name`, `tool_calls` and others.

    role: str
    content: Annotated[
        str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None,
        build_union_validator("a string or a list of text parts"),
    ] = None


class ConversationFields(ChatOptions):
    messages: list[ChatMessage] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool = False  # The chat template adds them.

    @property
    def is_cheap_to_render(self) -> bool:
        return len(self.messages) <= _MAX_CHEAP_MESSAGES

    def dump_messages(self) -> list[dict[str, Any]]:
        return [{name: value for name, value in message if value is not None} for message in self.messages]


class ChatRequest(ConversationFields, GenerationRequest):
    max_tokens: int | None = Field(default=None, ge=1, description="Default: the remaining context")
    max_completion_tokens: int | None = Field(default=None, ge=1, description="Overrides max_tokens")
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, description="Needs logprobs")

    @property
    def is_cheap(self) -> bool:
        return super().is_cheap and self.is_cheap_to_render

    @property
    def may_need_grammar(self) -> bool:
        return super().may_need_grammar or bool(self.tools)

    def _create_choices(self, input_processor: InputProcessor) -> list[Choice]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        input_processor.check_logprobs(self.top_logprobs, "top_logprobs")
        params = self._build_sampling_params(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        chat, messages = input_processor.text.chat, self.dump_messages()
        prompt = chat.render_prompt(messages, self)
        output_spec = chat.build_output_spec(messages, self, prompt)
        choices = input_processor.prepare_choices(
            [prompt], params, output_spec, add_special_tokens=self.add_special_tokens
        )
        if self.echo:
            echo = get_assistant_prefix(messages, self)
            for choice in choices:
                choice.echo = echo
        return choices
