"""Runs in llama.cpp's environment. Converts a Llama checkpoint, then times a batch for each line of input."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import ml_dtypes  # noqa: F401 (registers bfloat16 with numpy)
import numpy as np
from safetensors.numpy import load_file

MAX_SEQUENCES = 32
MAX_LENGTH = 512


def write_gguf(
    directory: Path, path: Path, config: dict[str, Any], quantization_type: gguf.GGMLQuantizationType
) -> None:
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    # As llama-quantize does, keep the LM head wider than 4 bits.
    lm_head_name = "token_embd.weight" if config.get("tie_word_embeddings") else "output.weight"
    lm_head_type = gguf.GGMLQuantizationType.Q8_0 if quantization_type.name == "Q4_0" else quantization_type
    for shard in sorted(directory.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            if num_heads := heads.get(name.split(".")[-2]):
                # llama.cpp's RoPE pairs adjacent channels, and transformers' pairs a head's two halves.
                tensor = (
                    tensor.reshape(num_heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
                )
            new_name = names.get_name(name, try_suffixes=(".weight",))
            if tensor.ndim == 1:
                writer.add_tensor(new_name, tensor.astype(np.float32))
            else:
                tensor_type = lm_head_type if new_name == lm_head_name else quantization_type
                writer.add_tensor(
                    new_name, gguf.quantize(tensor.astype(np.float32), tensor_type), raw_dtype=tensor_type
                )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Model:
    def __init__(self, path: Path, vocab_size: int) -> None:
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        params = llama.llama_context_default_params()
        params.n_ctx = params.n_batch = MAX_SEQUENCES * MAX_LENGTH
        params.n_seq_max = MAX_SEQUENCES
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        self._context = llama.llama_init_from_model(model, params)
        self._batch = llama.llama_batch_init(params.n_batch, 0, 1)
        self._vocab_size = vocab_size

    def run_batch(self, prompts: list[list[int]], steps: int) -> dict[str, Any]:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        prefill, first_tokens = self._run_step(prompts, 0)
        decode, tokens = 0.0, first_tokens
        for step in range(steps):
            seconds, tokens = self._run_step([[token] for token in tokens], len(prompts[0]) + step)
            decode += seconds
        return {"prefill": prefill, "decode": decode, "first_tokens": first_tokens}

    def _run_step(self, new_tokens: list[list[int]], position: int) -> tuple[float, list[int]]:
        """Times only `llama_decode`, excluding batch construction and sampling."""
        batch, row = self._batch, 0
        for sequence, token_ids in enumerate(new_tokens):
            for offset, token in enumerate(token_ids):
                batch.token[row], batch.pos[row] = token, position + offset
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = offset == len(token_ids) - 1
                row += 1
        batch.n_tokens = row
        start = time.perf_counter()
        if status := llama.llama_decode(self._context, batch):
            sys.exit(f"llama_decode failed with status {status}")
        llama.llama_synchronize(self._context)
        seconds = time.perf_counter() - start
        logits = np.ctypeslib.as_array(
            llama.llama_get_logits(self._context), (len(new_tokens), self._vocab_size)
        )
        return seconds, logits.argmax(1).tolist()


def main(directory: Path, quantization_type: str) -> None:
    llama._logger.set_verbose(False)
    config = json.loads((directory / "config.json").read_bytes())
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "model.gguf")
        write_gguf(directory, path, config, gguf.GGMLQuantizationType[quantization_type])
        model = Model(path, config["vocab_size"])
        for line in sys.stdin:
            print(json.dumps(model.run_batch(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
