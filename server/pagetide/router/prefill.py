"""P/D disaggregation: a prefill server computes a long prompt before a decode server is selected."""

import logging
import math
from dataclasses import replace

from aiohttp import web

from pagetide.config.router import RouterConfig
from pagetide.http.errors import ApiError
from pagetide.protocol import router as protocol
from pagetide.router.proxy import ProxiedRequest
from pagetide.router.registry import PoolRegistry
from pagetide.router.request import ParsedRequest

logger = logging.getLogger(__name__)


class PrefillRouter:
    def __init__(self, config: RouterConfig, registry: PoolRegistry, decode_registry: PoolRegistry) -> None:
        self.registry = registry
        self._decode_registry = decode_registry
        # After any failure here, the decode server can still compute the prompt.
        self._config = replace(config, queue_timeout=config.target_ttft, max_retries=0)

    async def prefill_prompt(self, http_request: web.Request, request: ParsedRequest) -> str:
        """Return the id of the KV producer that now has the prompt's blocks, or "" if none has."""
        min_tokens = self._config.min_prefill_tokens
        if request.num_prompt_tokens < min_tokens or not request.pool_name:
            return ""
        decode_pool = self._decode_registry.get_pool(request.pool_name)
        num_cached_tokens = max(
            (backend.count_cached_tokens(request) for backend in decode_pool.serving_backends), default=0
        )
        if request.num_prompt_tokens - num_cached_tokens < min_tokens:
            return ""
        model_name = request.model_name or request.pool_name
        pool = self.registry.get_pool(model_name)
        pool.metrics.num_requests += 1  # even if the pool is empty, so that it scales up from zero
        if not decode_pool.fingerprints & pool.fingerprints:
            return ""
        prefill_request = replace(request, num_sequences=1, model_name=model_name, pool_name=pool.name)
        proxied = ProxiedRequest(
            self._config, self.registry, http_request, prefill_request, prefill_only=True
        )
        budget = self._decode_registry.budget  # One limit covers both queues.
        budget.used += len(request.body)
        try:
            response = await proxied.run_with_retries()
        except ApiError:
            return ""
        finally:
            budget.used -= len(request.body)
        if response.status == protocol.STATUS_WRONG_SERVER:
            logger.warning("A prefill server was not started with --kv-role prefill.")
        return response.body.decode() if response.status == 200 else ""

    def expire_requests(self, now: float) -> None:
        """No request waits for a prefill pool that has no backend."""
        self.registry.expire_requests(now)
        for pool in self.registry.all_pools:
            if not pool.serving_backends:
                pool.expire_requests(math.inf)
