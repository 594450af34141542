"""Shrinks any causal model of transformers, and compares the engine's logprobs with that model's own."""

import copy

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from pagetide.config.engine import EngineConfig
from pagetide.engine.core import Engine
from tests.support.engine import (
    compute_reference_logprobs,
    create_greedy_params,
    create_random_prompts,
    generate,
)

VOCAB_SIZE = 301
TOLERANCE = 1e-3  # of a logprob
_MAX_PARAMETERS = 20_000_000
_NUM_LAYERS = 4
# Each size, and the names that configs give it.
_NAMES_BY_SIZE = {
    1: "n_group topk_group num_kv_shared_layers first_k_dense_replace",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts kv_n_heads "
    "num_kv_heads",
    _NUM_LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    8: "qk_rope_head_dim rotary_dim",
    16: "head_dim v_head_dim qk_nope_head_dim kv_channels hidden_size_per_layer_input",
    24: "sliding_window attention_chunk_size sliding_window_size",
    32: "kv_lora_rank q_lora_rank moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim",
    96: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim dff ffn_hidden_size "
    "dense_intermediate_size intermediate_size_mlp",
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    512: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
# For the types whose default config is incomplete, or has sizes that depend on each other.
_HEADS = {"head_dim": 16, "num_key_value_heads": 2}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_OVERRIDES = {
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral", "nemotron"], _HEADS),
    **dict.fromkeys(["deepseek_v2", "dots1"], _EXPERTS),
    **dict.fromkeys(["lfm2", "lfm2_moe"], _CONVOLUTIONS),
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "granitemoehybrid": {
        "layer_types": ["attention"] * 4,
        "mamba_d_head": 1,
        "position_embedding_type": "rope",
    },
    "hrm_text": {"num_layers_per_stack": 2, "H_cycles": 2, "L_cycles": 1, "num_hidden_layers": 8},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
}


def create_small_config(model_type, **settings):
    default = CONFIG_MAPPING[model_type]().to_dict()
    fields = _shrink_fields(default) | _OVERRIDES.get(model_type, {}) | settings
    return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(fields))


def write_small_model(directory, config):
    """Returns the model in float32, with eager attention, which is the one that applies every option."""
    with torch.device("meta"):
        num_parameters = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if num_parameters > _MAX_PARAMETERS:
        raise ValueError(f"The config still has {num_parameters} parameters.")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    # transformers initializes norm weights to 1 and biases to 0, which would hide a loader that skipped them.
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and "embed_positions" not in name:
            is_scale = tensor.ndim < 2 and not name.endswith("bias")
            tensor.copy_(0.12 * torch.randn_like(tensor) + is_scale)
    model.save_pretrained(directory)
    return model


def create_engine(directory, kernels=None, **options):
    defaults = {"device": "cpu", "dtype": "float32", "model_impl": "transformers", "max_model_len": 128}
    defaults |= {"max_num_batched_tokens": 32, "max_num_seqs": 4, "num_gpu_blocks_override": 64}
    return Engine(EngineConfig(model=str(directory), **defaults | options), kernels)


def measure_logprob_error(engine, model, prompt_lengths=(45, 13)):
    """The largest error over two batched sequences, with chunked prefill and decode beyond any window."""
    prompts = create_random_prompts(VOCAB_SIZE - 10, *prompt_lengths)
    prompts = [[token_id + 10 for token_id in prompt] for prompt in prompts]  # no special tokens
    outputs = generate(engine, prompts, create_greedy_params(5, logprobs=5, prompt_logprobs=5))
    errors = []
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output.error is None, output.error
        expected = compute_reference_logprobs(model, prompt + output.token_ids)[:-1]
        for row, logprobs in zip(expected, output.prompt_logprobs + output.logprobs, strict=True):
            errors.append((torch.tensor(logprobs.top_logprobs) - row[logprobs.top_ids]).abs().max())
    return float(torch.stack(errors).max())


def _shrink_fields(fields):
    num_layers = fields.get("num_hidden_layers")
    small = {}
    for name, value in fields.items():
        if name == "per_layer_config":  # the config derives it again
            continue
        if isinstance(value, dict) and name.endswith("_config"):
            value = _shrink_fields(value)
        elif name in _SIZES and type(value) is int and value > 0:
            value = _SIZES[name]
        elif name.endswith("token_id") and value is not None:
            value = {"bos_token_id": 0, "pad_token_id": 1}.get(name, 2)
        elif isinstance(value, list) and len(value) == num_layers:  # keep each kind of layer
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            value = (kinds * _NUM_LAYERS)[:_NUM_LAYERS]
        small[name] = value
    if "is_decoder" in small:
        small["is_decoder"] = True
    if "kv_lora_rank" in small:  # MLA has a key head for each query head, and derives its head sizes
        small["num_key_value_heads"] = small.get("num_attention_heads")
        small = {name: value for name, value in small.items() if name not in ("head_dim", "qk_head_dim")}
    return small
