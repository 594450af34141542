"""Errors that the user can fix. Each message is one line that names the cause and the fix."""

from enum import StrEnum


class ExitReason(StrEnum):
    """The values are LLMService condition reasons. See protocol/exit_reasons.py."""

    MODEL_NOT_FOUND = "ModelNotFound"
    MODEL_GATED = "ModelGated"
    OUT_OF_MEMORY = "OutOfMemory"

    @property
    def tag(self) -> str:
        return f"[reason={self}]"


class StartupError(RuntimeError):
    """A command or `LLM` cannot start with the given options or model."""

    def __init__(self, message: str, *, reason: ExitReason | None = None) -> None:
        super().__init__(message)
        self.reason = reason


class InvalidRequestError(ValueError):
    """A request is invalid. `param` names the offending field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
