"""Supplies defaults for the sampling fields that a request omits, from `generation_config.json`."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pagetide.errors import InvalidRequestError, StartupError
from pagetide.inputs.model_files import read_json_config
from pagetide.inputs.tokenizer import Tokenizer
from pagetide.protocol.engine import TokenParams
from pagetide.sampling_params import SamplingParams

_NEUTRAL_VALUES = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class GenerationDefaults:
    def __init__(self, model_directory: Path, tokenizer: Tokenizer, source: str = "auto") -> None:
        """`source` is --generation-config. The model's EOS token ids apply for any value of it."""
        path = model_directory / "generation_config.json"
        config = model_config = _read_non_null_fields(path)
        if source == "vllm":
            config = {}
        elif source != "auto":
            if not (path := Path(source).expanduser() / path.name).is_file():
                raise StartupError(
                    f"{path} does not exist: --generation-config must be auto, vllm or that file's directory."
                )
            config = _read_non_null_fields(path)
        sampling = {name: config.get(name, neutral) for name, neutral in _NEUTRAL_VALUES.items()}
        try:
            self._params = SamplingParams(max_tokens=config.get("max_new_tokens"), **sampling)
        except ValidationError as error:
            first = error.errors()[0]
            raise StartupError(f"{path} has an invalid {first['loc'][0]}. {first['msg']}.") from None

        # A multimodal checkpoint may declare it only for its text model.
        fields = _read_non_null_fields(model_directory / "config.json")
        config_eos = (fields.get("text_config", {}) | fields | model_config | config).get("eos_token_id")
        tokenizer_eos = tokenizer.backend.token_to_id(tokenizer.special_tokens_map.get("eos_token", ""))
        candidates = [*(config_eos if isinstance(config_eos, list) else [config_eos]), tokenizer_eos]
        self.eos_token_ids = frozenset(token_id for token_id in candidates if token_id is not None)

    @property
    def fingerprint_fields(self) -> tuple[object, ...]:
        return self._params, sorted(self.eos_token_ids)

    def resolve_params(self, params: SamplingParams, *, token_limit: int, vocab_size: int) -> TokenParams:
        """`token_limit` caps `max_tokens` and `min_tokens`."""
        sampling = {
            name: getattr(self._params, name) if getattr(params, name) is None else getattr(params, name)
            for name in _NEUTRAL_VALUES
        }
        sampling["top_k"] = max(0, sampling["top_k"])
        requested = params.max_tokens if "max_tokens" in params.model_fields_set else None
        max_tokens = 1 if requested == 0 else requested or self._params.max_tokens or params.max_tokens
        if max_tokens and params.min_tokens > max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({params.min_tokens}) is above max_tokens ({max_tokens}).", "min_tokens"
            )
        eos_token_ids = [] if params.ignore_eos else [eos for eos in self.eos_token_ids if eos < vocab_size]
        return TokenParams(
            max_tokens=min(max_tokens or token_limit, token_limit),
            min_tokens=min(params.min_tokens, token_limit),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=params.logit_bias or {},
            seed=params.seed,
            stop_token_ids=frozenset(eos_token_ids + params.stop_token_ids),
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            **sampling,
        )


def _read_non_null_fields(path: Path) -> dict[str, Any]:
    return {name: value for name, value in read_json_config(path).items() if value is not None}
