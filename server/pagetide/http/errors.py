"""The exception behind every HTTP error response."""

from pagetide.protocol.endpoints import JSON_MEDIA_TYPE, ErrorEncoder

_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    502: {"X-Should-Retry": "false"},  # The router has already retried. OpenAI's clients obey this header.
    503: {"Retry-After": "1", "Connection": "close"},  # A new connection can reach another replica.
}


class ApiError(Exception):
    """It is independent of the API dialect: the endpoint's `ErrorEncoder` supplies the format."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    @property
    def headers(self) -> dict[str, str]:
        return {"Content-Type": JSON_MEDIA_TYPE} | _HEADERS_BY_STATUS.get(self.status, {})

    def encode_body(self, encoder: ErrorEncoder) -> bytes:
        return encoder.encode_body(self.status, str(self), self.param)


class ClientDisconnectedError(ApiError):
    def __init__(self) -> None:
        super().__init__(499, "The client disconnected.")
