"""Extracts `AutoTokenizer`'s choice of class, which the server applies without importing transformers."""

from transformers.models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
)

from pagetide.models.registry import MODELS, WRAPPERS

_GENERIC_CLASSES = "TokenizersBackend", "PythonBackend", "PreTrainedTokenizer", "MistralCommonBackend"


def list_tokenizer_classes(verified_types):
    """The `tokenizer_classes` and `forced_tokenizer_types` of a `Survey`, for every type that is served."""
    model_types = sorted({*verified_types, *MODELS, *WRAPPERS})
    names = {
        key: name.removesuffix("Fast") for key in model_types if (name := TOKENIZER_MAPPING_NAMES.get(key))
    }
    return (
        {key: "" if name in _GENERIC_CLASSES else name for key, name in names.items()},
        [
            key
            for key, name in names.items()
            if key in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS and name not in _GENERIC_CLASSES
        ],
    )
