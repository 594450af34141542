"""The input path: converts prompts to validated sequences, each with a `Choice` for its output."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pagetide.config.engine import EngineConfig
from pagetide.config.text import TextConfig
from pagetide.errors import InvalidRequestError
from pagetide.inputs.chat import ChatFormat
from pagetide.inputs.chat_template import ChatTemplate, find_template
from pagetide.inputs.generation_config import GenerationDefaults
from pagetide.inputs.grammar import Grammar
from pagetide.inputs.tokenizer import Tokenizer
from pagetide.models.hub import locate_model
from pagetide.outputs.chat_parser import ChatOutputSpec
from pagetide.outputs.processor import Choice
from pagetide.protocol.engine import EngineInfo, NewSequence, StructuredOutput, TokenParams
from pagetide.sampling_params import SamplingParams

Prompt = str | list[int]


class TextAssets:
    """A model's tokenizer, generation defaults and chat format. They load in parallel with the engine."""

    def __init__(self, model_directory: Path, config: TextConfig, download_dir: str | None = None) -> None:
        tokenizer_directory = model_directory
        if config.tokenizer is not None:
            tokenizer_directory = locate_model(config.tokenizer, download_dir=download_dir, weights=False)
        self.config = config
        self.tokenizer = tokenizer = Tokenizer(tokenizer_directory)
        self.defaults = GenerationDefaults(model_directory, tokenizer, config.generation_config)
        self._chat: ChatFormat | None = None
        if default_source := find_template(config.chat_template, tokenizer_directory, tokenizer.config):
            template = tool_template = ChatTemplate(default_source, tokenizer.special_tokens_map)
            tool_source = find_template(
                config.chat_template, tokenizer_directory, tokenizer.config, "tool_use"
            )
            if tool_source and tool_source != default_source:
                tool_template = ChatTemplate(tool_source, tokenizer.special_tokens_map)
            self._chat = ChatFormat(template, tool_template, config)

    @property
    def fingerprint_fields(self) -> tuple[object, ...]:
        """The settings, other than tokenizer files, that determine a request's tokens and its response."""
        return (
            self.tokenizer.special_tokens_map,
            self.defaults.fingerprint_fields,
            self._chat and self._chat.fingerprint_fields,
        )

    @property
    def chat(self) -> ChatFormat:
        if self._chat is None:
            raise InvalidRequestError("This model has no chat template: set one with --chat-template.")
        return self._chat


class InputProcessor:
    """Thread-safe."""

    def __init__(self, text: TextAssets, config: EngineConfig, info: EngineInfo) -> None:
        self.text = text
        self.config = config
        self.info = info
        self._uses_priority = config.scheduling_policy == "priority"
        self._sequence_ids = itertools.count()

    def prepare_choices(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        spec: ChatOutputSpec | None = None,
        *,
        add_special_tokens: bool = True,
    ) -> list[Choice]:
        """Return `params.n` consecutive choices for each prompt. Only chat requests have a `spec`."""
        self.check_vocabulary(params.stop_token_ids, "stop_token_ids")
        self.check_vocabulary(list(params.logit_bias or ()), "logit_bias")
        self.check_logprobs(params.logprobs, "logprobs")
        self.check_logprobs(params.prompt_logprobs, "prompt_logprobs")
        tokenized = [self._tokenize_prompt(prompt, params, add_special_tokens) for prompt in prompts]
        shared_params = self._resolve_params(params, spec)
        priority = params.priority if self._uses_priority else 0
        choices: list[Choice] = []
        for token_ids in tokenized:
            remaining = self.info.max_model_len - len(token_ids)
            prompt_params = shared_params
            if remaining < shared_params.max_tokens:
                prompt_params = replace(
                    shared_params, max_tokens=remaining, min_tokens=min(shared_params.min_tokens, remaining)
                )
            for choice_index in range(params.n):
                sequence_id = next(self._sequence_ids)
                sequence = NewSequence(
                    sequence_id, token_ids, prompt_params, choice_index, priority, params.cache_salt
                )
                choices.append(Choice(len(choices), sequence, params, self.text.tokenizer, spec))
        return choices

    def check_vocabulary(self, token_ids: list[int], param: str) -> None:
        vocab_size = self.info.vocab_size
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < vocab_size:
                raise InvalidRequestError(
                    f"Token id {token_id} in {param} is outside the vocabulary, 0 to {vocab_size - 1}.", param
                )

    def check_logprobs(self, count: int | None, param: str) -> None:
        if (count or 0) > (limit := self.text.config.max_logprobs):
            raise InvalidRequestError(f"{param} may be at most {limit} (--max-logprobs).", param)

    def _resolve_params(self, params: SamplingParams, spec: ChatOutputSpec | None) -> TokenParams:
        info, defaults = self.info, self.text.defaults
        resolved = defaults.resolve_params(params, token_limit=info.max_model_len, vocab_size=info.vocab_size)
        grammar = Grammar(self.text.tokenizer.tag_ids)
        rule = None
        if params.structured_outputs:
            rule = grammar.match_structured_output(params.structured_outputs, params.structured_output_field)
        if (rule := spec.build_rule(grammar, rule) if spec else rule) is None:
            return resolved
        if params.min_tokens:
            raise InvalidRequestError(
                "min_tokens cannot be used with structured output: "
                "constrained decoding stops when the grammar is complete.",
                "min_tokens",
            )
        eos_token_ids = [token_id for token_id in defaults.eos_token_ids if token_id < info.vocab_size]
        if not (end_token_ids := eos_token_ids or params.stop_token_ids):
            raise InvalidRequestError(
                "This model has no EOS token, so structured output needs stop_token_ids.",
                "stop_token_ids",
            )
        serialized = grammar.finalize_grammar(rule, params.cache_salt)
        structured_output = StructuredOutput(
            serialized, str(self.text.tokenizer.path), tuple(sorted(end_token_ids))
        )
        return replace(resolved, structured_output=structured_output)

    def _tokenize_prompt(self, prompt: Prompt, params: SamplingParams, add_special_tokens: bool) -> list[int]:
        tokenizer, max_model_len = self.text.tokenizer, self.info.max_model_len
        truncated_length = params.truncate_prompt_tokens
        if isinstance(prompt, str):
            if not truncated_length and tokenizer.is_far_over_limit(prompt, max_model_len):
                raise _build_too_long_error(max_model_len, "many more")
            prompt = tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        if not prompt:
            raise InvalidRequestError("The prompt is empty.", "prompt")
        if truncated_length == -1 and (truncated_length := max_model_len - (params.max_tokens or 1)) < 1:
            raise InvalidRequestError(
                "truncate_prompt_tokens -1 would keep nothing: "
                f"max_tokens fills the context length of {max_model_len}.",
                "truncate_prompt_tokens",
            )
        if truncated_length:
            prompt = prompt[-min(truncated_length, max_model_len - 1) :]
        if len(prompt) >= max_model_len:
            raise _build_too_long_error(max_model_len, len(prompt))
        self.check_vocabulary(prompt, "prompt")
        return prompt


def _build_too_long_error(max_model_len: int, token_count: int | str) -> InvalidRequestError:
    return InvalidRequestError(
        f"This model's maximum context length is {max_model_len} tokens, "
        f"and the prompt has {token_count}, which leaves no tokens for the output. Shorten the prompt.",
        "prompt",
    )
