"""The operator's settings, which apply to every LLMService."""

from dataclasses import dataclass

from pagetide_operator.api.v1alpha1.schema import Object
from pagetide_operator.api.v1alpha1.spec import Cache


@dataclass(frozen=True)
class Settings:
    cpu_image: str
    cuda_image: str
    router_image: str
    default_cache: Cache | None = None
    network_peers: list[Object] | None = None  # Other peers that may reach routed servers. None allows all.
