"""Tokenizers of other families: the test model's with Qwen3's tags and template, and one like Llama 2's."""

import json

import tokenizers
from tokenizers import decoders, normalizers, processors

from pagetide.models.hub import locate_model
from tests.support.servers import MODEL

TAGS = {"<think>": 3, "</think>": 4, "<tool_call>": 5, "</tool_call>": 6}

TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\nCall these in <tool_call> tags: ' }}
    {{- tools | map(attribute='function.name') | join(', ') + '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content }}
    {%- for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' }}
{%- if enable_thinking is true %}{{ '<think>\\n' }}{% endif %}
{%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"""


def write_tagged_tokenizer(directory):
    source = (locate_model(MODEL, weights=False) / "tokenizer.json").read_text()
    replaced = {token["id"]: token["content"] for token in json.loads(source)["added_tokens"]}
    for tag, token_id in TAGS.items():
        source = source.replace(f'"{replaced[token_id]}"', f'"{tag}"')
    (directory / "tokenizer.json").write_text(source)
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    return directory


def write_sentencepiece_tokenizer(directory):
    """Built as Llama 2's is: a marker for spaces, byte fallback, and the first space stripped."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "▁a"]
    model = tokenizers.models.BPE(
        {token: i for i, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(tokens))])
    backend.enable_truncation(2)
    backend.save(str(directory / "tokenizer.json"))
    return directory
