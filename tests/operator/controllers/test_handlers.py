"""The operator's start-up."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from pagetide_operator.controllers import handlers
from pagetide_operator.kube.client import RESOURCES, ApiError

pytestmark = pytest.mark.unit


def fill_cache(rejection_count):
    """Return the kinds listed from an API server that rejects the first `rejection_count` requests."""
    rejections, listed = iter(range(rejection_count)), []

    async def resync(kind, namespace):
        if next(rejections, None) is not None:
            raise ApiError(403, "forbidden")
        listed.append(kind)
        return set()

    context = SimpleNamespace(kube=SimpleNamespace(resync=resync))
    asyncio.run(handlers.ControllerManager(context, None).fill_cache())
    return listed


def test_fill_cache_retries_until_attempts_are_exhausted(monkeypatch):
    monkeypatch.setattr(asyncio, "sleep", AsyncMock())
    assert fill_cache(rejection_count=9) == list(RESOURCES)
    with pytest.raises(ApiError, match="forbidden"):
        fill_cache(rejection_count=10)
