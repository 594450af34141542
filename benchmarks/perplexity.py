"""The error of bf16 relative to float32 on real text, in Pagetide and in transformers."""

from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.context import PAGETIDE, BenchmarkContext, Row
from pagetide.engine.core import Engine
from pagetide.protocol.engine import NewSequence, TokenParams

_NUM_PASSAGES = 8
_PASSAGE_TOKENS = 512


def measure_perplexity(context: BenchmarkContext) -> list[Row]:
    passages = tokenize_passages(
        context, [topics[name] for name in sorted(topics)], _NUM_PASSAGES, _PASSAGE_TOKENS
    )
    results = {
        (name, dtype): compute(context, dtype, passages).double()
        for name, compute in (
            (PAGETIDE, _compute_pagetide_logprobs),
            ("transformers", _compute_transformers_logprobs),
        )
        for dtype in ("bfloat16", "float32")
    }
    reference = results["transformers", "float32"]
    return [
        {
            "name": f"{name}, {dtype}",
            "perplexity": (-logprobs.mean()).exp().item(),
            "perplexity_change_percent": 100 * (reference - logprobs).mean().expm1().item(),
            "mean_logprob_error": (logprobs - reference).abs().mean().item(),
        }
        for (name, dtype), logprobs in results.items()
    ]


def tokenize_passages(
    context: BenchmarkContext, texts: list[str], count: int, length: int
) -> list[list[int]]:
    """The first `length` tokens of the first `count` texts that are at least that long."""
    tokenizer = Tokenizer.from_file(str(context.model_directory / "tokenizer.json"))
    encodings = tokenizer.encode_batch(texts)
    return [encoding.ids[:length] for encoding in encodings if len(encoding) >= length][:count]


def compute_logprobs(engine: Engine, passages: list[list[int]]) -> Tensor:
    logprobs = {}
    for index, passage in enumerate(passages):
        engine.add_sequence(NewSequence(index, passage, TokenParams(max_tokens=1, prompt_logprobs=0)))
    while engine.has_work:
        for output in engine.step().outputs:
            logprobs[output.id] = [entry.logprob for entry in output.prompt_logprobs or ()]
    return torch.tensor([logprobs[index] for index in range(len(passages))])


def _compute_pagetide_logprobs(context: BenchmarkContext, dtype: str, passages: list[list[int]]) -> Tensor:
    return compute_logprobs(context.create_engine(dtype), passages)


@torch.inference_mode()
def _compute_transformers_logprobs(
    context: BenchmarkContext, dtype: str, passages: list[list[int]]
) -> Tensor:
    model = AutoModelForCausalLM.from_pretrained(context.model_directory, dtype=getattr(torch, dtype))
    losses = [
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1].float(), ids[1:], reduction="none")
        for ids in torch.tensor(passages)
    ]
    return -torch.stack(losses)
