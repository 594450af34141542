"""The `autoscaling` part of an LLMService's spec."""

from typing import Annotated

from pydantic import ConfigDict, Field

from pagetide.config.router import RouterConfig
from pagetide_operator.api.v1alpha1.schema import Count, Schema, build_cel_rule

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60}


class Autoscaling(Schema):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rule(
            "self.minReplicas <= self.maxReplicas", "minReplicas must not exceed maxReplicas"
        )
    )

    enabled: bool = True
    """If false, the operator sets no replica count, so that you or another autoscaler can."""
    min_replicas: int = Field(default=1, ge=0, json_schema_extra={"format": "int32"})
    """The minimum number of replicas. With 0, an idle service scales to zero until the next request."""
    max_replicas: Count = 8
    """The maximum number of replicas."""
    target_kv_cache_utilization: int = Field(default=80, ge=1, le=100, alias="targetKVCacheUtilization")
    """Scale up when the replicas' mean KV cache utilization exceeds this percentage."""
    target_queue_depth: Count = 4
    """Scale up when the number of queued requests per replica exceeds this."""
    target_time_to_first_token: str = Field(
        default=f"{RouterConfig.target_ttft:g}s",
        max_length=12,
        pattern=r"^([1-9][0-9]*(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)(ms|s|m)$",
    )
    """The time to first token (TTFT) target of the autoscaler and the routers, such as 500ms or 2s."""
    scale_down_delay_seconds: Annotated[int, Field(ge=0, le=86400)] | None = None
    """The scale-down stabilization window, and the idle time before scaling to zero. Default: the start-up
    time plus 55 for the window, with 600 of burst history, and 300 for the idle time."""

    def get_scale_down_delay(self, default: float) -> float:
        return default if self.scale_down_delay_seconds is None else self.scale_down_delay_seconds

    @property
    def target_ttft_seconds(self) -> float:
        number = self.target_time_to_first_token.rstrip("ms")
        return float(number) * _SECONDS_PER_UNIT[self.target_time_to_first_token.removeprefix(number)]
