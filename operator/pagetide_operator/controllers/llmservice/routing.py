"""Enables or disables the routers, in an order that keeps the service available.

Enable:  start the routers, restart the servers with --behind-router, point the Service at the routers.
Disable: point the Service at the servers, let the routers drain, restart the servers without the flag.

The step is derived from the existing pods, so it survives an operator restart or a reverted edit.
"""

from dataclasses import dataclass

from pagetide_operator.controllers.llmservice.pods import Pools
from pagetide_operator.manifests.common import BEHIND_ROUTER


@dataclass(frozen=True)
class Routing:
    enabled: bool = False
    routed: bool = False  # The Service selects the routers.
    behind_router: bool = False  # New servers start with --behind-router.

    @property
    def is_converged(self) -> bool:
        return self.enabled == self.routed == self.behind_router


def get_next_routing(enabled: bool, pools: Pools) -> Routing:
    servers, routers = pools.servers, pools.routers
    if enabled:
        routed = all(BEHIND_ROUTER.items() <= pod["metadata"]["labels"].items() for pod in servers.pods)
    else:  # Until a server is ready, only a router can queue a request.
        routed = bool(routers.ready) and not servers.ready
    return Routing(enabled, routed, behind_router=routed or bool(routers.started))
