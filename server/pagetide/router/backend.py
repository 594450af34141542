"""One server, as the router knows it from its load reports."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Self

import aiohttp
import msgspec

from pagetide.protocol import router as protocol
from pagetide.protocol.prefix_index import PrefixIndex
from pagetide.router.cancel_scopes import CancelScopes
from pagetide.router.dispatcher import Replica

logger = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.2

_decode_report = msgspec.msgpack.Decoder(protocol.LoadReport).decode


class BackendState(Enum):
    CONNECTING = auto()  # The first connection attempt has no result yet.
    CONNECTED = auto()
    DISCONNECTED = auto()
    UNREACHABLE = auto()
    TIMED_OUT = auto()
    HTTP_ERROR = auto()
    UNAUTHORIZED = auto()
    NOT_BEHIND_ROUTER = auto()
    NOT_PAGETIDE = auto()
    UNSUPPORTED_VERSION = auto()


_DESCRIPTIONS = {
    BackendState.CONNECTING: "is connecting",
    BackendState.CONNECTED: "is connected",
    BackendState.DISCONNECTED: "closed its load report stream",
    BackendState.UNREACHABLE: "is unreachable ({detail})",
    BackendState.TIMED_OUT: "sent no load report for {detail} s (--backend-timeout)",
    BackendState.HTTP_ERROR: "returned HTTP status {detail}",
    BackendState.UNAUTHORIZED: "rejected the router's API key",
    BackendState.NOT_BEHIND_ROUTER: "was not started with --behind-router",
    BackendState.NOT_PAGETIDE: "is not a Pagetide server",
    BackendState.UNSUPPORTED_VERSION: "is incompatible: {detail}",
}
_STATES_BY_STATUS = {401: BackendState.UNAUTHORIZED, 404: BackendState.NOT_BEHIND_ROUTER}
_MISCONFIGURED_STATES = {
    *_STATES_BY_STATUS.values(),
    BackendState.NOT_PAGETIDE,
    BackendState.UNSUPPORTED_VERSION,
}


class Backend(Replica):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.url = url
        self.state = BackendState.CONNECTING
        self.is_listed = True  # An unlisted backend gets no new requests, but is watched while it has any.
        self.model_names: tuple[str, ...] = ()  # from its last report, even if it is now down
        # Canceled when reports stop, because a lost node closes no connection.
        self.open_requests = CancelScopes()
        self._state_detail = ""
        self._last_report_time = -math.inf

    @property
    def is_serving(self) -> bool:
        """Whether it accepts new requests when it has capacity."""
        return self.load is not None and not self.load.is_draining

    @property
    def is_misconfigured(self) -> bool:
        """Whether it has an error that waiting will not fix."""
        return self.state in _MISCONFIGURED_STATES

    @property
    def state_description(self) -> str:
        return _DESCRIPTIONS[self.state].format(detail=self._state_detail)

    @property
    def _is_in_use(self) -> bool:
        return self.is_listed or bool(self.open_requests or self.reservations.requests)

    async def watch_reports(
        self,
        session: aiohttp.ClientSession,
        timeout: float,
        on_models_change: Callable[[], None],
        on_load_change: Callable[[Self], None],
    ) -> None:
        """Keep the backend's attributes current for as long as it is in use."""
        client_timeout = aiohttp.ClientTimeout(connect=timeout, sock_read=timeout)
        while self._is_in_use:
            detail = ""
            try:
                async with session.get(self.url + protocol.REPORTS_PATH, timeout=client_timeout) as response:
                    if response.ok:
                        protocol.check_peer_version(response.headers)
                        state = await self._read_reports(response, on_models_change, on_load_change)
                    else:
                        state = _STATES_BY_STATUS.get(response.status, BackendState.HTTP_ERROR)
                        detail = str(response.status)
            except TimeoutError:
                state, detail = BackendState.TIMED_OUT, f"{timeout:g}"
                self._last_report_time = -math.inf
            except aiohttp.ClientError as error:
                state, detail = BackendState.UNREACHABLE, type(error).__name__
            except msgspec.DecodeError:
                state = BackendState.NOT_PAGETIDE
            except protocol.UnsupportedVersionError as error:
                state, detail = BackendState.UNSUPPORTED_VERSION, str(error)
            self.load = None
            if time.monotonic() - self._last_report_time > timeout:  # By then all that it sent has arrived.
                self.open_requests.cancel_all()
            was_connecting = self.state is BackendState.CONNECTING
            self._set_state(state, detail)
            if was_connecting:
                on_models_change()  # Requests for an unknown model were waiting for this result.
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _read_reports(
        self,
        response: aiohttp.ClientResponse,
        on_models_change: Callable[[], None],
        on_load_change: Callable[[Self], None],
    ) -> BackendState:
        """Return the state that the end of the stream implies."""
        self.prefix_index, decoder = PrefixIndex(), protocol.FrameDecoder()
        while self._is_in_use and (data := await response.content.readany()):
            for frame in decoder.feed(data):
                report = _decode_report(frame.payload)
                self.load = report.load if self.is_listed else None
                self.prefix_index.add(report.prefix_hashes, report.load.cache_capacity_tokens)
                if self.state is not BackendState.CONNECTED or report.model_names != self.model_names:
                    self.model_names = report.model_names
                    self._set_state(BackendState.CONNECTED)
                    on_models_change()
            self._last_report_time = time.monotonic()
            on_load_change(self)
        # A Pagetide server sends its first report immediately.
        if self.state is not BackendState.CONNECTED and response.content.at_eof():
            return BackendState.NOT_PAGETIDE
        return BackendState.DISCONNECTED

    def _set_state(self, state: BackendState, detail: str = "") -> None:
        is_change = state is not self.state or detail != self._state_detail
        self.state, self._state_detail = state, detail
        if is_change and self.is_listed:
            level = logging.INFO if state is BackendState.CONNECTED else logging.WARNING
            logger.log(level, "Backend %s %s.", self.url, self.state_description)
