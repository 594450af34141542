"""The requests and responses of /tokenize and /detokenize."""

from typing import Self

from pydantic import Field, StrictInt, model_validator

from pagetide.api.dialect import ImmediateResponse
from pagetide.api.openai.requests import MAX_MESSAGES, ChatMessage, ConversationFields, OpenAIBody
from pagetide.errors import InvalidRequestError
from pagetide.inputs.processor import InputProcessor


class TokenizeRequest(ConversationFields, OpenAIBody):
    prompt: str | None = None
    messages: list[ChatMessage] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool = Field(default=True, description="For messages, the default is false")
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_input_fields(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise InvalidRequestError("Give either prompt or messages.", "prompt")
        if self.messages and "add_special_tokens" not in self.model_fields_set:
            self.add_special_tokens = False
        return self

    @property
    def is_cheap(self) -> bool:
        return self.is_cheap_to_render


class TokenizeResponse(ImmediateResponse):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None

    @classmethod
    def from_request(cls, body: TokenizeRequest, input_processor: InputProcessor) -> Self:
        tokenizer, prompt = input_processor.text.tokenizer, body.prompt
        if prompt is None:
            prompt = input_processor.text.chat.render_prompt(body.dump_messages(), body)
        token_ids = tokenizer.encode(prompt, add_special_tokens=body.add_special_tokens)
        token_strings = list(map(tokenizer.get_token_string, token_ids)) if body.return_token_strs else None
        return cls(len(token_ids), input_processor.info.max_model_len, token_ids, token_strings)


class DetokenizeRequest(OpenAIBody):
    tokens: list[StrictInt] = Field(fail_fast=True)


class DetokenizeResponse(ImmediateResponse):
    prompt: str

    @classmethod
    def from_request(cls, body: DetokenizeRequest, input_processor: InputProcessor) -> Self:
        input_processor.check_vocabulary(body.tokens, "tokens")
        return cls(input_processor.text.tokenizer.decode(body.tokens))
