"""Applies tokenizer_config.json and its companion files to tokenizer.json, as `AutoTokenizer` does.

transformers uses tokenizer.json unchanged only for generic tokenizer classes. For the others it keeps the
vocabulary, the merges and the post-processor, and takes the rest of the pipeline from the class. Importing
transformers takes seconds, so its rules are implemented here, and tests compare the two.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from pagetide.inputs.model_files import read_json_config
from pagetide.models.transformers_backend.allowlist import read_survey

CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

# In the order in which those that the vocabulary lacks are assigned ids.
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GPT2_TOKENS = dict.fromkeys(_LLAMA_TOKENS, "<|endoftext|>")
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_INFILL_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
# The classes that have a pipeline of their own, each with its default special tokens.
_ClassDefaults = dict[str, Mapping[str, str | None]]
_SENTENCEPIECE_CLASSES: _ClassDefaults = {
    "LlamaTokenizer": _LLAMA_TOKENS,
    "CodeLlamaTokenizer": _LLAMA_TOKENS | _INFILL_TOKENS,
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}
_BYTE_LEVEL_CLASSES: _ClassDefaults = {
    "GPT2Tokenizer": _GPT2_TOKENS | {"pad_token": None},
    "GPTNeoXTokenizer": _GPT2_TOKENS | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": _QWEN_TOKENS,
    "Qwen3_5Tokenizer": _QWEN_TOKENS,
}
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 keeps combining marks with their letters.
_QWEN3_5_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLIT_PATTERNS = {"Qwen2Tokenizer": _QWEN2_PATTERN, "Qwen3_5Tokenizer": _QWEN3_5_PATTERN}
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer_config(directory: Path) -> dict[str, Any]:
    """special_tokens_map.json overrides tokenizer_config.json, unless that has `added_tokens_decoder`."""
    settings = read_json_config(directory / "tokenizer_config.json")
    extra_tokens = settings.pop("extra_special_tokens", None)
    if not extra_tokens and "additional_special_tokens" in settings:
        extra_tokens = settings["additional_special_tokens"] or []
    if "added_tokens_decoder" not in settings:
        token_map = read_json_config(directory / "special_tokens_map.json")
        if isinstance(mapped := token_map.pop("extra_special_tokens", None), dict):
            token_map |= mapped
        elif mapped:
            extra_tokens = [*(extra_tokens or []), *mapped]
        elif extra_tokens is None:
            extra_tokens = token_map.get("additional_special_tokens")
        settings |= token_map
    if isinstance(extra_tokens, dict):  # These have names, as `eos_token` does.
        return settings | extra_tokens
    return settings | {"extra_special_tokens": extra_tokens}


def configure_tokenizer(
    stored: Tokenizer, directory: Path, settings: dict[str, Any], *, is_byte_level: bool
) -> tuple[Tokenizer, dict[str, str]]:
    """Return the effective tokenizer and its named special tokens. `stored` is tokenizer.json's."""
    model_config = read_json_config(directory / "config.json")
    class_defaults = _BYTE_LEVEL_CLASSES if is_byte_level else _SENTENCEPIECE_CLASSES
    class_name = _resolve_class_name(settings, model_config)
    # A class whose pipeline does not match the vocabulary would drop characters, so the file's is kept.
    has_own_pipeline = class_name in class_defaults and isinstance(stored.model, models.BPE)

    defaults = {"pad_token": stored.padding["pad_token"]} if stored.padding else {}
    named_tokens = _get_named_tokens({**defaults, **class_defaults.get(class_name, {}), **settings})
    extra_tokens = [_parse_token(token) for token in settings.get("extra_special_tokens") or []]
    added_tokens = _read_added_tokens(stored, directory, settings)

    tokenizer = _build_pipeline(stored, class_name, settings) if has_own_pipeline else stored
    _add_tokens(tokenizer, added_tokens, [*named_tokens.values()], extra_tokens)
    names = {name: token.content for name, token in named_tokens.items()}
    if has_own_pipeline and class_name == "Qwen2Tokenizer":  # It resets the flags of its special tokens.
        tokenizer.add_special_tokens([*names.values(), *(token.content for token in extra_tokens)])
    if has_own_pipeline and class_name == "CodeLlamaTokenizer" and (bos := names.get("bos_token")):
        bos_id = tokenizer.token_to_id(bos)
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, bos_id)])
    if settings.get("fix_mistral_regex") and _has_outdated_tekken_pattern(tokenizer, model_config):
        tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), "isolated")
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    # Some files keep these from training, and would truncate or pad prompts.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, names


def _resolve_class_name(settings: dict[str, Any], model_config: dict[str, Any]) -> str:
    """An empty name stands for the generic class."""
    declared = settings.get("tokenizer_class") or model_config.get("tokenizer_class") or ""
    survey, model_type = read_survey(), model_config.get("model_type", "")
    registered = survey.tokenizer_classes.get(model_type)
    overrides_declared = registered == "" or model_type in survey.forced_tokenizer_types
    if registered is not None and (not declared or (overrides_declared and "auto_map" not in settings)):
        return registered
    return declared.removesuffix("Fast")


def _build_pipeline(stored: Tokenizer, class_name: str, settings: dict[str, Any]) -> Tokenizer:
    """The class's own pipeline around the stored vocabulary, with no added tokens."""
    model = stored.model
    model.byte_fallback = model.fuse_unk = is_sentencepiece = class_name in _SENTENCEPIECE_CLASSES
    model.dropout, model.ignore_merges = None, False
    tokenizer = Tokenizer(model)
    if stored.post_processor is not None and class_name != "GPTNeoXTokenizer":
        tokenizer.post_processor = stored.post_processor
    if (add_prefix_space := settings.get("add_prefix_space")) is None:
        add_prefix_space = is_sentencepiece

    if class_name == "GemmaTokenizer":
        model.unk_token = _parse_token(settings.get("unk_token") or "<unk>").content
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.decoder = decoders.Sequence(_create_sentencepiece_decoders())
        return tokenizer

    if is_sentencepiece:
        is_llama = class_name == "LlamaTokenizer"
        # `legacy` also puts a space after each added token.
        scheme = (
            "never" if not add_prefix_space else "always" if is_llama and settings.get("legacy") else "first"
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
        strip = [decoders.Strip(" ", left=1)] if add_prefix_space or not is_llama else []
        tokenizer.decoder = decoders.Sequence([*_create_sentencepiece_decoders(), *strip])
        return tokenizer

    pattern = _SPLIT_PATTERNS.get(class_name)
    split = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=not pattern)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*split, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    if class_name != "GPT2Tokenizer":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _create_sentencepiece_decoders() -> list[decoders.Decoder]:
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def _parse_token(token: str | dict[str, Any], *, special: bool = True) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token, special=special)
    flags = {"special": special} | {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
    return AddedToken(token["content"], **flags)


def _get_named_tokens(settings: dict[str, Any]) -> dict[str, AddedToken]:
    names = [*_STANDARD_NAMES, *(name for name in settings if name.endswith("_token"))]
    return {
        name: _parse_token(settings[name]) for name in names if isinstance(settings.get(name), str | dict)
    }


def _read_added_tokens(stored: Tokenizer, directory: Path, settings: dict[str, Any]) -> list[AddedToken]:
    """In the order of their declared ids."""
    if (declared := settings.get("added_tokens_decoder")) is not None:
        tokens = {int(token_id): _parse_token(token, special=False) for token_id, token in declared.items()}
    else:
        listed = [*map(settings.get, _STANDARD_NAMES), *(settings.get("extra_special_tokens") or [])]
        special_contents = {_parse_token(token).content for token in listed if token}
        tokens = {
            token_id: _parse_token(content, special=content in special_contents)
            for content, token_id in read_json_config(directory / "added_tokens.json").items()
        } | stored.get_added_tokens_decoder()
    return [tokens[token_id] for token_id in sorted(tokens)]


def _add_tokens(
    tokenizer: Tokenizer, added: list[AddedToken], named: list[AddedToken], extra: list[AddedToken]
) -> None:
    """Add the tokens that are new or have other flags. Special tokens add only contents that are new."""
    existing = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    pending = {token.content: token for token in added if repr(token) != repr(existing.get(token.content))}
    for token in named + extra:
        if token.content not in existing:
            pending.setdefault(token.content, token)
    for token in named:
        if token.content in pending:
            pending[token.content].special = True
    tokenizer.add_tokens([*pending.values()])


def _has_outdated_tekken_pattern(tokenizer: Tokenizer, model_config: dict[str, Any]) -> bool:
    """transformers 4 converted Mistral's Tekken tokenizers with another model's pattern."""
    return (
        model_config.get("model_type") in ("mistral", "ministral")
        and int((model_config.get("transformers_version") or "4").partition(".")[0]) < 5
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence)
        and tokenizer.get_vocab_size() > 100_000
    )
