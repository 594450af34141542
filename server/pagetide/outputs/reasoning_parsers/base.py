"""The interface of a reasoning parser."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import ClassVar

from pagetide.outputs.events import TextEvent
from pagetide.outputs.grammar_builder import GrammarBuilder


class ReasoningState(Enum):
    NOT_STARTED = auto()  # The model may start a reasoning block.
    IN_PROGRESS = auto()
    ENDING = auto()  # The block has ended, and whitespace or markup may precede the content.
    FINISHED = auto()  # No reasoning can follow.


class ReasoningParser(ABC):
    """The class describes one reasoning format, and an instance parses one choice's output."""

    tags: ClassVar[tuple[str, ...]]  # all markup, which the detokenizer keeps even if it is a special token

    def __init__(self, state: ReasoningState) -> None:
        self.state = state

    @classmethod
    @abstractmethod
    def matches_template(cls, template_source: str) -> bool:
        """Return whether a chat template uses this format."""

    @classmethod
    @abstractmethod
    def get_initial_state(cls, prompt: str, assistant_prefix: str) -> ReasoningState:
        """Return the state at the end of `prompt`. `assistant_prefix` is the message being continued."""

    @classmethod
    @abstractmethod
    def build_rule(cls, grammar: GrammarBuilder, state: ReasoningState) -> str:
        """Return a Lark expression for what may precede structured output, from an unfinished `state`."""

    @abstractmethod
    def parse_text(self, text: str, *, is_last: bool) -> list[TextEvent]:
        """Consume the next chunk of output, and return the events that it completes, in order.

        Their content still includes any tool calls. The result must not depend on chunk boundaries, and no
        event may have empty text.
        """
