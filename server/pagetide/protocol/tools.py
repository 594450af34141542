"""The tools that a chat request declares, which the chat template and the tool parsers both read."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")  # The chat template renders unknown fields too.

    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(
        default=None, description='Enforce the `parameters` schemas with tool_choice "auto" too'
    )


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(BaseModel):
    name: str


class NamedTool(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName
