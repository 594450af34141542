"""The checks that need only `config.json` and the result of `make survey`. Imports no torch."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pagetide.errors import StartupError
from pagetide.layers.quantization.config import read_quantization_config
from pagetide.models.shards import INDEX_FILE, SINGLE_FILE

SURVEY_PATH = Path(__file__).with_name("survey.json")
# Fields that vLLM applies and transformers ignores.
_IGNORED_FIELDS = (
    "ada_rms_norm_t_cond",
    "compression_config",
    "dual_chunk_attention_config",
    "llama_4_scaling",
    "use_fope",
)


class Survey(NamedTuple):
    """By `model_type`."""

    transformers_version: str
    architectures: dict[str, str]  # of the types whose logprobs equal transformers'
    rejection_reasons: dict[str, str]
    tokenizer_classes: dict[str, str]  # what `AutoTokenizer` registers. The generic class has an empty name
    forced_tokenizer_types: list[str]  # for which it ignores the class that a checkpoint declares


class UnsupportedModelError(StartupError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name} is not supported ({cause}): use a model that docs/models.md lists.")
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return StartupError, (str(self),)


@cache
def read_survey() -> Survey:
    return Survey(**json.loads(SURVEY_PATH.read_bytes()))


def check_allowlist(fields: dict[str, Any]) -> None:
    """Raise StartupError unless the survey verified this `model_type` and architecture."""
    survey, model_type = read_survey(), fields["model_type"]
    expected = survey.architectures.get(model_type)
    name = (fields.get("architectures") or [expected or model_type])[0]
    if expected is None:
        unknown = (
            f"model_type {model_type!r} is not a causal language model in transformers "
            f"{survey.transformers_version}, and code in a model's repository is never run"
        )
        raise UnsupportedModelError(name, survey.rejection_reasons.get(model_type, unknown))
    # transformers serves some published architectures, such as ExaoneForCausalLM, with another's class.
    if name != expected and name.lower() != f"{model_type.replace('_', '')}forcausallm":
        raise UnsupportedModelError(name, f"model_type {model_type!r} is served only as {expected}")
    read_quantization_config(fields)  # which rejects an unknown scheme
    for each in fields, fields.get("text_config") or {}:
        rope = each.get("rope_scaling") or each.get("rope_parameters") or {}
        if field := next((field for field in _IGNORED_FIELDS if each.get(field) or rope.get(field)), None):
            raise UnsupportedModelError(name, f"transformers ignores {field} in config.json")
    if fields.get("transformers_weights") not in (None, SINGLE_FILE, INDEX_FILE):
        raise UnsupportedModelError(name, "transformers_weights in config.json names another file")
