"""The `engine` part of an LLMService's spec."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from pagetide.config.engine import DEFAULT_MAX_NUM_SEQS, EngineConfig
from pagetide.config.http import HttpConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide_operator.api.v1alpha1.schema import Count, Schema, build_cel_rules

# The flags that other fields set, or that the probes, the routers and the drain rely on.
_RESERVED_FLAGS = (
    "api-key|behind-router|device|download-dir|help|host|kv-(host|peer|port|role)|model|port|revision"
    "|served-model-name|shutdown-timeout|speculative-config|tensor-parallel-size"
)
MAX_TENSOR_PARALLEL_SIZE = 16
_NGRAM_DEFAULTS = SpeculativeConfig(method="ngram")
_DRAFT_MODEL_DEFAULTS = SpeculativeConfig(method="draft_model", model="any")
_DEFAULT_LOOKUP_MIN, _DEFAULT_LOOKUP_MAX = _NGRAM_DEFAULTS.lookup_range
LookupLength = Annotated[int, Field(ge=1, le=64)]
Flag = Annotated[
    str,
    Field(
        max_length=4096,  # The API server limits the estimated cost of CEL rules.
        json_schema_extra=build_cel_rules(
            {
                "must be --name or --name=value": "self.matches('^--[a-z][-a-z0-9]*(=|$)')",
                "the operator sets this flag, from the spec's fields": (
                    f"!self.matches('^--(no-)?({_RESERVED_FLAGS})(=|$)')"
                ),
            }
        ),
    ),
]


class Speculative(Schema):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            {
                "method draft_model requires a model, and ngram accepts none": (
                    "(self.method == 'draft_model') == has(self.model)"
                ),
                "revision applies to a draft model from the Hub": (
                    "!has(self.revision) || (has(self.model) && !self.model.startsWith('/'))"
                ),
                "promptLookupMin and promptLookupMax apply to ngram": (
                    "self.method == 'ngram' || !(has(self.promptLookupMin) || has(self.promptLookupMax))"
                ),
                "promptLookupMin must not exceed promptLookupMax": (
                    "!has(self.promptLookupMin) || !has(self.promptLookupMax)"
                    " || self.promptLookupMin <= self.promptLookupMax"
                ),
            }
        )
    )

    method: Literal["ngram", "draft_model"]
    """ngram drafts by prompt lookup. draft_model runs a small model with the same tokenizer."""
    model: str | None = Field(
        default=None, max_length=253, pattern=r"^(/model/|[A-Za-z0-9_])[-A-Za-z0-9_./]*$"
    )
    """The draft model: a Hub name, or /model/DIRECTORY for a directory in `model.volume`."""
    revision: str | None = Field(default=None, min_length=1, max_length=253)
    """The draft model's Hub branch, tag or commit, which is pinned as the model's is. Default: main."""
    num_speculative_tokens: Count | None = Field(
        default=None,
        description="The maximum number of draft tokens per step. "
        f"Default: {_NGRAM_DEFAULTS.max_draft_length} "
        f"for ngram, {_DRAFT_MODEL_DEFAULTS.max_draft_length} for a draft model.",
    )
    prompt_lookup_min: LookupLength | None = Field(
        default=None, description=f"The minimum n-gram length to match. Default: {_DEFAULT_LOOKUP_MIN}."
    )
    prompt_lookup_max: LookupLength | None = Field(
        default=None, description=f"The maximum n-gram length to match. Default: {_DEFAULT_LOOKUP_MAX}."
    )


class Engine(Schema):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = None
    """The data type of the activations and the unquantized weights. Default: a 16-bit type."""
    max_model_len: Count | None = None
    """The maximum number of prompt and output tokens. Default: the model's, capped at KV cache capacity."""
    max_num_seqs: Count | None = Field(
        default=None,
        description="The maximum number of sequences in a batch. "
        f"Default: {DEFAULT_MAX_NUM_SEQS['cuda']} on a GPU, {DEFAULT_MAX_NUM_SEQS['cpu']} on a CPU.",
    )
    max_num_batched_tokens: Count | None = None
    """The token budget of a step, for chunked prefill. Default: 8192 on a GPU, 256 on a CPU."""
    kv_cache_memory_bytes: int | None = Field(default=None, ge=1, json_schema_extra={"format": "int64"})
    """The KV cache's size. Default: derived from the available memory."""
    gpu_memory_utilization: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description=f"The fraction of GPU memory to use. Default: {EngineConfig.gpu_memory_utilization}.",
    )
    enable_prefix_caching: bool | None = None
    """Reuse the KV blocks of cached prompt prefixes. Default: true."""
    shutdown_timeout: Count | None = Field(
        default=None,
        description="Seconds that a terminating replica has to drain its requests. "
        f"Default: {HttpConfig.shutdown_timeout:g}.",
    )
    quantization: Literal["int8", "fp8"] | None = None
    """Quantize the weights at load time. A quantized checkpoint needs no value."""
    kv_cache_dtype: Literal["auto", "fp8", "bfloat16", "float16"] | None = None
    """fp8 doubles the KV cache's capacity. Default: fp8 if the checkpoint declares it, otherwise `dtype`."""
    tensor_parallel_size: int | None = Field(default=None, ge=1, le=MAX_TENSOR_PARALLEL_SIZE)
    """With `gpus: 0`, the number of processes to shard the model across. Default: one per GPU, or one."""
    speculative: Speculative | None = None
    """Speculative decoding: propose several draft tokens per step, which the model verifies. Default: off."""
    extra_args: list[Flag] = Field(default=[], max_length=64)
    """Additional flags of `pagetide serve`, each as --name or --name=value. A field overrides its flag."""
