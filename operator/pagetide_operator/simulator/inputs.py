"""Loads and validates the inputs of `pagetide simulate`: the trace, the hardware profile and the spec."""

from pathlib import Path

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pagetide.errors import StartupError
from pagetide.protocol.traces import TraceRequest, read_trace
from pagetide_operator.api.v1alpha1.autoscaling import Autoscaling
from pagetide_operator.api.v1alpha1.schema import Schema
from pagetide_operator.api.v1alpha1.spec import KIND, Model, Spec
from pagetide_operator.simulator.engine import Hardware
from pagetide_operator.simulator.shapes import SHAPES, generate_trace, scale_trace

MAX_REQUESTS = 30_000_000
MAX_DAYS = 31
MAX_REPLICAS = 10_000
_MAX_FILE_BYTES = 2**20


class Profile(Schema):
    """A replica's cost model and limits. Costs are in seconds, as in `pagetide_step_cost_seconds`."""

    model_config = ConfigDict(allow_inf_nan=False)

    per_step: float = Field(ge=0, le=100)
    per_token: float = Field(gt=0, le=100)
    per_kv_token: float = Field(default=0, ge=0, le=1)
    per_attention_pair: float = Field(default=0, ge=0, le=1)
    per_sequence: float = Field(default=0, ge=0, le=100)
    per_all_experts: float = Field(default=0, ge=0, le=100)
    expert_ratio: float = Field(default=0, ge=0, le=1)
    kv_tokens: int = Field(ge=16, le=10**9)
    max_num_seqs: int = Field(default=256, ge=1, le=10**6)
    max_num_batched_tokens: int = Field(default=8192, ge=1, le=10**9)

    def to_hardware(self, spec: Spec) -> Hardware:
        limits = spec.engine.model_dump(include={"max_num_seqs", "max_num_batched_tokens"}, exclude_none=True)
        return Hardware(**self.model_dump() | limits)


L4 = Profile(per_step=0.053, per_token=0.0002, kv_tokens=40_000)  # approximates an 8B model


def load_trace(source: str, multiplier: float, seed: int) -> list[TraceRequest]:
    if source in SHAPES:
        trace = generate_trace(SHAPES[source], seed)
    elif Path(source).exists():
        trace = read_trace(Path(source))
    else:
        raise StartupError(f"{source} is neither a file nor a shape ({', '.join(SHAPES)}).")
    if (days := trace[-1].arrival / 86400) > MAX_DAYS:
        raise StartupError(f"The trace spans {days:,.0f} days (limit: {MAX_DAYS}). Check its timestamps.")
    if len(trace) * multiplier > MAX_REQUESTS:
        raise StartupError(f"At most {MAX_REQUESTS:,} requests can be simulated. Lower --multiplier.")
    if not (trace := scale_trace(trace, multiplier, seed)):
        raise StartupError(f"--multiplier {multiplier:g} leaves no requests.")
    return trace


def load_profile(source: str) -> Profile:
    if source.lower() == "l4":
        return L4
    if source.startswith(("http://", "https://")):
        return fetch_profile(source)
    documents = _read_yaml(Path(source))
    return _validate_model(Profile, documents[0] if documents else None, source)


def fetch_profile(url: str) -> Profile:
    try:
        response = httpx.get(url.rstrip("/").removesuffix("/v1").removesuffix("/metrics") + "/metrics")
        families = list(text_string_to_metric_families(response.raise_for_status().text))
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise StartupError(f"Cannot read the metrics of {url}: {error}") from None
    fields: dict[str, float] = {}
    for sample in (sample for family in families for sample in family.samples):
        name, labels = sample.name, sample.labels
        if name == "pagetide_step_cost_seconds":
            fields[f"per_{labels['per']}"] = sample.value
        elif name in ("pagetide_max_num_seqs", "pagetide_max_num_batched_tokens", "pagetide_expert_ratio"):
            fields[name.removeprefix("pagetide_")] = sample.value
        elif name == "vllm:cache_config_info" and labels.get("num_gpu_blocks", "").isdigit():
            fields["kv_tokens"] = int(labels["block_size"]) * int(labels["num_gpu_blocks"])
    if not fields.get("per_token"):
        raise StartupError(
            f"{url} reports no step cost. Use a server, not a router, that has served requests."
        )
    return _validate_model(Profile, fields, url)


def build_default_spec(target_ttft_seconds: float) -> Spec:
    autoscaling = Autoscaling(
        max_replicas=64, target_time_to_first_token=f"{round(1000 * target_ttft_seconds)}ms"
    )
    return Spec(model=Model(name="simulated"), autoscaling=autoscaling)


def load_spec(path: Path) -> Spec:
    """Returns the spec of the only LLMService among the file's objects."""
    objects = [document for document in _read_yaml(path) if isinstance(document, dict)]
    services = [manifest for manifest in objects if manifest.get("kind") == KIND]
    if len(services) != 1:
        raise StartupError(f"{path} must contain one {KIND}, not {len(services)}.")
    spec = _validate_model(Spec, services[0].get("spec"), f"{path}: spec")
    if spec.autoscaling.min_replicas > spec.autoscaling.max_replicas:
        raise StartupError(f"{path}: minReplicas must not exceed maxReplicas.")
    if spec.autoscaling.min_replicas > MAX_REPLICAS:
        raise StartupError(f"{path}: at most {MAX_REPLICAS:,} replicas can be simulated. Lower minReplicas.")
    return spec


def _read_yaml(path: Path) -> list[object]:
    try:
        with path.open("rb") as file:
            if len(text := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
                raise StartupError(f"{path} is larger than {_MAX_FILE_BYTES:,} bytes.")
        return list(yaml.safe_load_all(text))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise StartupError(f"{path} is not YAML: {error}") from None


def _validate_model[T: BaseModel](model: type[T], value: object, source: str) -> T:
    try:
        return model.model_validate(value, extra="forbid")
    except ValidationError as error:
        messages = (
            f"{'.'.join(map(str, item['loc']))}: {item['msg']}".lstrip(": ") for item in error.errors()
        )
        raise StartupError(f"{source}: {'; '.join(messages)}.") from None
