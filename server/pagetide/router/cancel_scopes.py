"""Cancels a group of tasks, each at a point where that is safe."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_RECHECK_SECONDS = 0.2


class CancelScopes:
    def __init__(self) -> None:
        self._open_scopes: dict[asyncio.Timeout, Callable[[], bool]] = {}
        self._deferred_scopes: set[asyncio.Timeout] = set()

    def __len__(self) -> int:
        return len(self._open_scopes)

    @asynccontextmanager
    async def open_scope(self, should_defer: Callable[[], bool]) -> AsyncIterator[None]:
        """After `cancel_all`, the block raises TimeoutError as soon as `should_defer` returns false."""
        async with asyncio.timeout(None) as scope:
            self._open_scopes[scope] = should_defer
            try:
                yield
            finally:
                self._open_scopes.pop(scope, None)

    def cancel_all(self) -> None:
        for scope in self._open_scopes.keys() - self._deferred_scopes:
            self._cancel_or_defer(scope)

    def _cancel_or_defer(self, scope: asyncio.Timeout) -> None:
        self._deferred_scopes.discard(scope)
        if (should_defer := self._open_scopes.get(scope)) is None:
            return
        if should_defer():
            self._deferred_scopes.add(scope)
            asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self._cancel_or_defer, scope)
        else:
            del self._open_scopes[scope]
            scope.reschedule(0)
