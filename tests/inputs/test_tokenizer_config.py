"""However a checkpoint declares its tokens, encoding and decoding equal `AutoTokenizer`'s."""

import functools
import json
import subprocess
import sys

import pytest
import tokenizers
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from pagetide.errors import StartupError
from pagetide.inputs.generation_config import GenerationDefaults
from pagetide.inputs.tokenizer import Tokenizer
from pagetide.outputs.detokenizer import IncrementalDetokenizer

TEXTS = [
    "Hello world",
    " Hello  world  123, it'S 4567\n\n camelCase/\n",
    "<s>[INST] Hello [/INST]world</s><s> Hello </s> world<unk>",
    "Hello<tool>world <tool> <end>Hello <end> x<extra> <pad> <image><stored>",
    "<|endoftext|>Hello<|padding|> ▁<PRE> x <MID>",
    "cafe\u0301 caf\u00e9 😀 , . n't नमस्ते",
]


@functools.cache
def train_tokenizer(kind):
    """The tokenizer.json of Llama 2 (`prepend`), Mistral 0.3 (`metaspace`) or Llama 3 (`byte_level`)."""
    special_tokens = ["<unk>", "<s>", "</s>"]
    if kind == "byte_level":
        backend = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
        split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+|."), "isolated")
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.Sequence([split, byte_level]),
            decoders.ByteLevel(),
        )
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
        alphabet = []
    trainer = trainers.BpeTrainer(
        special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*TEXTS[:2], "Hello", " world", "world"], trainer)
    if kind == "prepend":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    stored = json.loads(backend.to_str())
    if kind != "byte_level":
        vocab = stored["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    return json.dumps(stored)


def write_tokenizer(directory, kind, model_type, settings, **files):
    """`files` are other JSON files, by stem. The entries of `tokenizer` and `config` override defaults."""
    files["tokenizer"] = json.loads(train_tokenizer(kind)) | files.get("tokenizer", {})
    files["config"] = {"model_type": model_type} | files.get("config", {})
    for stem, content in (files | {"tokenizer_config": settings}).items():
        (directory / f"{stem}.json").write_text(json.dumps(content))
    return directory


def build_token(content, **flags):
    defaults = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"content": content, **defaults, **flags}


def assert_equals_transformers(directory):
    actual, expected = Tokenizer(directory), AutoTokenizer.from_pretrained(directory)
    assert actual.special_tokens_map == expected.special_tokens_map
    for text in TEXTS:
        for add_special_tokens in True, False:
            token_ids = actual.encode(text, add_special_tokens=add_special_tokens)
            assert token_ids == expected.encode(text, add_special_tokens=add_special_tokens), text
        assert actual.decode(token_ids) == expected.decode(token_ids)
        # Output follows a prompt, so it keeps its leading space.
        prompt_ids = expected.encode("world", add_special_tokens=False)
        detokenizer = IncrementalDetokenizer(actual, skip_special_tokens=True)
        output = "".join(map(detokenizer.add_token, token_ids)) + detokenizer.flush()
        assert expected.decode(prompt_ids) + output == expected.decode(prompt_ids + token_ids, True)


STORED = {str(n): build_token(content, special=True) for n, content in enumerate(["<unk>", "<s>", "</s>"])}
ADDED = {"9001": build_token("<end>", special=True), "9000": build_token("<tool>", special=False)}
PADDING = {
    "strategy": {"Fixed": 200},
    "direction": "Right",
    "pad_to_multiple_of": None,
    "pad_id": 0,
    "pad_type_id": 0,
    "pad_token": "<pad>",
}
TRUNCATION = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
# Each is the settings of tokenizer_config.json, and other files.
DECLARATIONS = {
    "nothing": ({}, {}),
    "legacy": ({"legacy": True}, {}),
    "not legacy": ({"legacy": False}, {}),
    "null settings": ({"legacy": None, "unk_token": None, "pad_token": None}, {}),
    "prefix space": ({"add_prefix_space": True}, {}),
    "no prefix space": ({"add_prefix_space": False, "legacy": True}, {}),
    "eos and no bos": ({"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"}, {}),
    "no post-processor": (
        {"add_bos_token": True, "bos_token": "<s>"},
        {"tokenizer": {"post_processor": None}},
    ),
    "added_tokens_decoder": ({"added_tokens_decoder": STORED | ADDED}, {}),
    "added_tokens_decoder omits stored tokens": ({"added_tokens_decoder": ADDED}, {}),
    "added_tokens_decoder changes flags": (
        {
            "added_tokens_decoder": STORED
            | {
                "0": build_token("<unk>", special=False),
                "1": build_token("<s>", special=True, normalized=True),
                "2": build_token("</s>", special=True, lstrip=True, rstrip=True),
            }
        },
        {},
    ),
    "eos is not flagged special": ({"added_tokens_decoder": STORED | ADDED, "eos_token": "<tool>"}, {}),
    "added_tokens.json": ({"eos_token": "<end>"}, {"added_tokens": {"<end>": 9001, "<tool>": 9000}}),
    "special_tokens_map.json": (
        {"eos_token": "</s>"},
        {
            "special_tokens_map": {
                "eos_token": build_token("<end>", lstrip=True),
                "pad_token": "<pad>",
                "additional_special_tokens": ["<extra>"],
            }
        },
    ),
    "extra tokens in two files": (
        {"additional_special_tokens": ["<tool>"]},
        {"special_tokens_map": {"additional_special_tokens": ["<extra>"], "extra_special_tokens": ["<end>"]}},
    ),
    "superseded files": (
        {"added_tokens_decoder": STORED, "eos_token": "</s>"},
        {"special_tokens_map": {"eos_token": "<end>"}, "added_tokens": {"<tool>": 9000}},
    ),
    "serialized named token": (
        {"pad_token": build_token("<pad>", __type="AddedToken", lstrip=True, normalized=True)},
        {},
    ),
    "additional_special_tokens": (
        {
            "additional_special_tokens": ["<extra>", "<tool>"],
            "extra_special_tokens": {},
            "pad_token": "<pad>",
        },
        {},
    ),
    "extra_special_tokens list": ({"extra_special_tokens": ["<extra>"], "image_token": "<image>"}, {}),
    "extra_special_tokens dict": ({"extra_special_tokens": {"image_token": "<image>"}}, {}),
    "split_special_tokens": ({"split_special_tokens": True, "added_tokens_decoder": STORED | ADDED}, {}),
    "truncation and padding": ({}, {"tokenizer": {"truncation": TRUNCATION, "padding": PADDING}}),
    "clean_up_tokenization_spaces": ({"clean_up_tokenization_spaces": True}, {}),
}
TOKENIZERS = [
    ("prepend", "llama", "LlamaTokenizer"),
    ("prepend", "llama", "CodeLlamaTokenizer"),
    ("metaspace", "mistral", "LlamaTokenizer"),
    ("byte_level", "llama", "PreTrainedTokenizerFast"),
    ("byte_level", "llama", "GPT2Tokenizer"),
    ("byte_level", "qwen2", "Qwen2Tokenizer"),
    ("byte_level", "qwen3_5", "Qwen2Tokenizer"),
    ("metaspace", "gemma3", "GemmaTokenizer"),
]
CLASSES = [None, "PreTrainedTokenizerFast", "TokenizersBackend", "LlamaTokenizer", "LlamaTokenizerFast"]
BYTE_LEVEL_CLASSES = ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer", "Qwen2TokenizerFast"]


@pytest.mark.parametrize("declaration", DECLARATIONS)
@pytest.mark.parametrize("kind, model_type, class_name", TOKENIZERS)
def test_declaration_equals_transformers(tmp_path, kind, model_type, class_name, declaration):
    settings, files = DECLARATIONS[declaration]
    write_tokenizer(tmp_path, kind, model_type, settings | {"tokenizer_class": class_name}, **files)
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize(
    "kind, model_type, class_name",
    [("prepend", model_type, name) for model_type in ("llama", "mistral") for name in CLASSES]
    + [("metaspace", model_type, "LlamaTokenizer") for model_type in ("llama", "mixtral", "phi3")]
    + [("metaspace", model_type, None) for model_type in ("gemma2", "gemma4")]
    + [
        ("byte_level", model_type, name)
        for model_type in ("gpt2", "granite", "olmo3", "phi3", "qwen3_5_text", "qwen3_moe", "smollm3")
        for name in (None, "GPT2Tokenizer", "Qwen2Tokenizer")
    ]
    + [
        ("byte_level", model_type, name)
        for model_type in ("llama", "mistral", "qwen2", "qwen3")
        for name in CLASSES + BYTE_LEVEL_CLASSES
    ],
)
def test_class_resolution_equals_transformers(tmp_path, kind, model_type, class_name):
    assert_equals_transformers(write_tokenizer(tmp_path, kind, model_type, {"tokenizer_class": class_name}))


def test_class_may_be_declared_in_the_model_config(tmp_path):
    write_tokenizer(
        tmp_path, "prepend", "llama", {"add_prefix_space": None}, config={"tokenizer_class": "LlamaTokenizer"}
    )
    assert_equals_transformers(tmp_path)


def test_fix_mistral_regex_equals_transformers(tmp_path):
    model = json.loads(train_tokenizer("byte_level"))["model"]
    model["vocab"] |= {f"unused{n}": n for n in range(len(model["vocab"]), 100_001)}
    write_tokenizer(
        tmp_path, "byte_level", "mistral", {"fix_mistral_regex": True}, tokenizer={"model": model}
    )
    assert_equals_transformers(tmp_path)


def test_published_tokenizer_equals_transformers(model_directory):
    assert_equals_transformers(model_directory)


def test_byte_level_class_does_not_corrupt_a_sentencepiece_vocabulary(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, "prepend", "qwen2", {}))
    assert tokenizer.decode(tokenizer.encode(TEXTS[-1], add_special_tokens=False)) == TEXTS[-1]


@pytest.mark.parametrize(
    "files, expected_ids",
    [
        ({}, {2}),
        ({"config": {"eos_token_id": 7}}, {2, 7}),
        ({"config": {"eos_token_id": [7, 8]}, "generation_config": {"eos_token_id": None}}, {2, 7, 8}),
        ({"config": {"eos_token_id": 7}, "generation_config": {"eos_token_id": [8, 9]}}, {2, 8, 9}),
    ],
)
def test_eos_ids_are_the_tokenizers_and_the_generation_configs(tmp_path, files, expected_ids):
    write_tokenizer(tmp_path, "prepend", "llama", {"tokenizer_class": "LlamaTokenizer"}, **files)
    assert GenerationDefaults(tmp_path, Tokenizer(tmp_path)).eos_token_ids == expected_ids


@pytest.mark.parametrize("kind, model_type, class_name", TOKENIZERS)
def test_grammar_can_use_tokens_that_tokenizer_json_lacks(tmp_path, kind, model_type, class_name):
    settings = {"tokenizer_class": class_name, "added_tokens_decoder": STORED | ADDED, "eos_token": "<end>"}
    tokenizer = Tokenizer(write_tokenizer(tmp_path, kind, model_type, settings))
    (eos_id,) = GenerationDefaults(tmp_path, tokenizer).eos_token_ids
    vocabulary = LLTokenizer(tokenizer.path.read_text(), tokenizer.backend.get_vocab_size(), [eos_id])
    matcher = LLMatcher(vocabulary, f'start: <[{tokenizer.tag_ids["<tool>"]}]> "H"')
    assert matcher.consume_tokens([*map(tokenizer.backend.token_to_id, ["<tool>", "H", "<end>"])])


@pytest.mark.parametrize(
    "settings", [{"added_tokens_decoder": {"x": {}}}, {"additional_special_tokens": [1]}]
)
def test_malformed_config_is_a_startup_error(tmp_path, settings):
    with pytest.raises(StartupError, match=r"malformed .* tokenizer_config\.json"):
        Tokenizer(write_tokenizer(tmp_path, "prepend", "llama", settings))


def test_loading_does_not_import_transformers(tmp_path):
    write_tokenizer(tmp_path, "prepend", "llama", {"tokenizer_class": "LlamaTokenizer"})
    program = (
        "import pathlib, sys; from pagetide.inputs.tokenizer import Tokenizer; "
        "Tokenizer(pathlib.Path(sys.argv[1])); sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path], check=False).returncode == 0
