"""The interface of a tool parser."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pagetide.outputs.events import OutputEvent, ToolCallStart
from pagetide.outputs.grammar_builder import GrammarBuilder
from pagetide.protocol.tools import Function


class ToolParser(ABC):
    """The class describes one tool-call format, and an instance parses one choice's output."""

    start_tag: ClassVar[str]  # starts a call anywhere in the text
    tags: ClassVar[tuple[str, ...]]  # all markup, which the detokenizer keeps even if it is a special token

    def __init__(self, functions: Sequence[Function], *, is_forced: bool = False) -> None:
        """`is_forced` means that a grammar allows only calls."""
        self.call_count = 0
        self.has_incomplete_call = False  # The output ended inside a call.

    @classmethod
    @abstractmethod
    def matches_template(cls, template_source: str) -> bool:
        """Return whether a chat template uses this format."""

    @classmethod
    @abstractmethod
    def build_rule(
        cls, grammar: GrammarBuilder, functions: Sequence[Function], *, allow_parallel: bool, allow_text: bool
    ) -> str:
        """Return a Lark expression for valid calls. `allow_text` also allows content, with or without one."""

    @classmethod
    @abstractmethod
    def render_calls(cls, calls: Sequence[Mapping[str, Any]]) -> str:
        """Render earlier calls, each with `name` and `arguments`, for a chat template that omits them."""

    @abstractmethod
    def parse_text(self, text: str, *, is_last: bool, is_truncated: bool = False) -> list[OutputEvent]:
        """Consume the next chunk of output, and return the content and call events that it completes.

        The result must not depend on chunk boundaries, and no event may have empty text. `is_truncated` means
        that the model did not end the output itself.
        """

    def _start_call(self, name: str) -> ToolCallStart:
        self.call_count += 1
        return ToolCallStart(self.call_count - 1, f"call_{uuid.uuid4().hex[:24]}", name)
