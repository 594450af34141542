"""The format of Qwen3 and DeepSeek-R1: one `<think>...</think>` block at the start of the output."""

from pagetide.outputs.events import ContentText, ReasoningText, TextEvent
from pagetide.outputs.grammar_builder import GrammarBuilder
from pagetide.outputs.reasoning_parsers.base import ReasoningParser, ReasoningState
from pagetide.outputs.stop_strings import find_partial_match

_START_TAG, _END_TAG = "<think>", "</think>"


class ThinkTagParser(ReasoningParser):
    tags = (_START_TAG, _END_TAG)

    def __init__(self, state: ReasoningState) -> None:
        super().__init__(state)
        self._buffer = ""
        # A model may repeat the start tag that its chat template wrote.
        self._allows_start_tag = state in (ReasoningState.NOT_STARTED, ReasoningState.IN_PROGRESS)

    @classmethod
    def matches_template(cls, template_source: str) -> bool:
        return any(tag in template_source for tag in cls.tags)

    @classmethod
    def get_initial_state(cls, prompt: str, assistant_prefix: str) -> ReasoningState:
        """A chat template may open the block itself, or disable reasoning by writing an empty block."""
        prompt = prompt.rstrip()
        is_prefix_open = assistant_prefix.rfind(_START_TAG) > assistant_prefix.rfind(_END_TAG)
        if prompt.endswith(_START_TAG) or is_prefix_open:
            return ReasoningState.IN_PROGRESS
        if prompt.endswith(_END_TAG) or assistant_prefix:
            return ReasoningState.FINISHED
        return ReasoningState.NOT_STARTED

    @classmethod
    def build_rule(cls, grammar: GrammarBuilder, state: ReasoningState) -> str:
        remainder = rf"{grammar.match_text_through(_END_TAG)} /\n{{1,2}}/?"
        if state is ReasoningState.IN_PROGRESS:
            return remainder
        return f"({grammar.match_literal(_START_TAG)} {remainder})?"

    def parse_text(self, text: str, *, is_last: bool) -> list[TextEvent]:
        text, self._buffer = self._buffer + text, ""
        events: list[TextEvent] = []
        if self._allows_start_tag:
            stripped, is_reasoning = text.lstrip(), self.state is ReasoningState.IN_PROGRESS
            if stripped.startswith(_START_TAG):
                text, self.state = stripped.removeprefix(_START_TAG), ReasoningState.IN_PROGRESS
            elif stripped.startswith(_END_TAG) and not is_reasoning:
                text, self.state = stripped, ReasoningState.ENDING
            elif (_START_TAG.startswith(stripped) or _END_TAG.startswith(stripped)) and not is_last:
                self._buffer = text
                return events
            elif not is_reasoning:
                self.state = ReasoningState.FINISHED
            self._allows_start_tag = False
        if self.state is ReasoningState.IN_PROGRESS:
            reasoning, end_tag, text = text.partition(_END_TAG)
            if end_tag:
                self.state = ReasoningState.ENDING
            elif not is_last:
                end = find_partial_match(reasoning, [_END_TAG])
                reasoning, self._buffer = reasoning[:end], reasoning[end:]
            if reasoning:
                events.append(ReasoningText(reasoning))
        if self.state is ReasoningState.ENDING:
            while (text := text.lstrip("\n")).startswith(_END_TAG):
                text = text.removeprefix(_END_TAG)
            if _END_TAG.startswith(text) and not is_last:
                text, self._buffer = "", text
            else:
                self.state = ReasoningState.FINISHED
        if text:
            events.append(ContentText(text))
        return events
