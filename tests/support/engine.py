"""Runs sequences through an engine, and through transformers as the reference."""

import itertools

import torch

from pagetide.protocol.engine import NewSequence, SequenceOutput, TokenParams

_sequence_ids = itertools.count()


def create_greedy_params(max_tokens, **params):
    return TokenParams(max_tokens=max_tokens, temperature=0, **params)


def create_random_prompts(vocab_size, *lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]


def submit_prompt(engine, prompt, params, **fields):
    sequence_id = next(_sequence_ids)
    engine.add_sequence(NewSequence(sequence_id, prompt, params, **fields))
    return sequence_id


def collect_outputs(step, results):
    """Merge a step's outputs into `results`, which has one output for each sequence."""
    for output in step.outputs:
        merged: SequenceOutput = results.setdefault(output.id, output)
        if merged is not output:
            assert merged.finish_reason is None
            merged.token_ids += output.token_ids
            merged.logprobs = merged.logprobs and merged.logprobs + output.logprobs
            merged.finish_reason, merged.error = output.finish_reason, output.error


def run_until_idle(engine, results=None):
    results = {} if results is None else results
    while engine.has_work:
        collect_outputs(engine.step(), results)
    return results


def generate(engine, prompts, params, **fields):
    all_params = params if isinstance(params, list) else [params] * len(prompts)
    ids = [submit_prompt(engine, *request, **fields) for request in zip(prompts, all_params, strict=True)]
    results = run_until_idle(engine)
    return [results[sequence_id] for sequence_id in ids]


def get_token_ids(outputs):
    return [output.token_ids for output in outputs]


@torch.inference_mode()
def compute_reference_logprobs(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].float().log_softmax(-1)
