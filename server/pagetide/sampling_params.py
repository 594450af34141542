"""The sampling fields, defined and validated once for HTTP requests and for `LLM`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from pagetide.errors import InvalidRequestError

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_BIASES = 65536

_Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_STRING_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
]
_StopTokens = Annotated[list[int], Field(max_length=MAX_STOP_TOKENS, fail_fast=True)]
_Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Biases = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]],
    Field(json_schema_extra={"propertyNames": {"pattern": "^[0-9]+$"}, "maxProperties": MAX_BIASES}),
]


def build_union_validator(description: str) -> WrapValidator:
    """Replace pydantic's error for each union member with one: the field must be `description`."""

    def validate_union(value: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise InvalidRequestError(f"{info.field_name} must be {description}.", info.field_name) from None

    return WrapValidator(validate_union)


def _check_bias_count(value: object) -> object:
    if isinstance(value, dict) and len(value) > MAX_BIASES:  # pydantic would validate each entry first.
        raise InvalidRequestError(f"logit_bias may have at most {MAX_BIASES} entries.", "logit_bias")
    return value


def _coerce_to_list(value: object) -> object:
    if value is None or value == "":
        return []
    return [value] if isinstance(value, str) else value


def _normalize_seed(seed: int | None) -> int | None:
    return None if seed == -1 else seed


class StructuredOutputsParams(BaseModel):
    """A structured output constraint. Set exactly one field."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    json_schema: str | dict[str, Any] | None = Field(default=None, alias="json", description="A JSON schema")
    json_object: bool | None = Field(default=None, description="Any JSON object")
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = Field(default=None, min_length=1)
    grammar: str | None = Field(default=None, description="Lark or GBNF")

    @model_validator(mode="after")
    def _check_exactly_one_field(self) -> Self:
        if sum(value is not None and value is not False for _, value in self) != 1:
            raise InvalidRequestError(
                "structured_outputs needs exactly one of json, json_object, regex, choice and grammar.",
                "structured_outputs",
            )
        return self


class SamplingParams(BaseModel):
    """Sampling parameters. `None` selects the default in the model's `generation_config.json`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)

    n: int = Field(default=1, ge=1, le=MAX_CHOICES, description="Number of choices per prompt")
    max_tokens: int | None = Field(default=16, ge=1, description="Capped at the remaining context length")
    min_tokens: int = Field(
        default=0, ge=0, description="Minimum number of tokens before EOS or a stop applies"
    )
    temperature: float | None = Field(default=None, ge=0, le=2, description="0 is greedy")
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, description="0 and -1 disable it")
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float = Field(default=0, ge=-2, le=2, description="Applies to output tokens")
    frequency_penalty: float = Field(default=0, ge=-2, le=2, description="Applies to output tokens")
    repetition_penalty: float | None = Field(
        default=None, gt=0, description="Applies to prompt and output tokens"
    )
    logit_bias: Annotated[_Biases | None, BeforeValidator(_check_bias_count)] = None
    seed: Annotated[_Seed | None, AfterValidator(_normalize_seed)] = Field(
        default=None, description="-1 is random"
    )
    stop: Annotated[_Stops, BeforeValidator(_coerce_to_list, json_schema_input_type=str | _Stops)] = []
    stop_token_ids: Annotated[_StopTokens, BeforeValidator(_coerce_to_list)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = Field(
        default=None, ge=0, description="Return logprobs of output tokens, and of this many top tokens"
    )
    prompt_logprobs: int | None = Field(default=None, ge=0, description="Like logprobs, for prompt tokens")
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = Field(
        default=None,
        description="Keep the last N prompt tokens. -1 keeps the context length minus max_tokens",
    )
    structured_outputs: StructuredOutputsParams | None = None
    priority: int = Field(default=0, ge=-(2**63), lt=2**63, description="Lower values are scheduled first")
    cache_salt: str = Field(
        default="", max_length=1024, description="Only requests with equal salts share the prefix cache"
    )

    @property
    def structured_output_field(self) -> str:
        """The request field that a structured output error names."""
        return "structured_outputs"
