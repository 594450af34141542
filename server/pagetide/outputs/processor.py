"""The output path: converts one sequence's tokens to events, a finish reason and token counts."""

from pagetide.outputs.chat_parser import ChatOutputParser, ChatOutputSpec
from pagetide.outputs.detokenizer import IncrementalDetokenizer, TokenDecoder
from pagetide.outputs.events import ContentText, Delta, OutputEvent, ToolCallStart, merge_events
from pagetide.outputs.logprobs import Logprobs, decode_logprobs, decode_prompt_logprobs
from pagetide.outputs.stop_strings import SkippedTokenStops, StopStringMatcher
from pagetide.protocol.engine import FinishReason, NewSequence, SequenceOutput, TokenLogprobs
from pagetide.sampling_params import SamplingParams


class Choice:
    """Accumulates output until `take_delta`, which a stream calls repeatedly and other callers once."""

    def __init__(
        self,
        index: int,
        sequence: NewSequence,
        params: SamplingParams,
        tokenizer: TokenDecoder,
        spec: ChatOutputSpec | None = None,
    ) -> None:
        self.index = index  # among the choices of all the request's prompts
        self.sequence = sequence
        self.tokenizer = tokenizer
        self.echo = ""  # precedes the output in the response
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None  # the matched entry of `stop` or `stop_token_ids`
        self.error: str | None = None
        self.num_tokens = 0
        self.cached_tokens = 0
        self._params = params
        self._is_prompt_only = params.max_tokens == 0  # The engine still samples one token.
        self._include_stop = params.include_stop_str_in_output
        self._detokenizer = IncrementalDetokenizer(
            tokenizer,
            skip_special_tokens=params.skip_special_tokens,
            kept_tags=spec.reasoning_tags + spec.call_tags if spec else (),
        )
        self._token_stops: SkippedTokenStops | None = None
        stops: list[str] = []
        if params.stop:
            self._token_stops = SkippedTokenStops(params.stop, tokenizer, self._detokenizer.skipped_ids)
            stops = list(self._token_stops.original_stops)
        self._parser: ChatOutputParser | None = None
        self._stop_matcher: StopStringMatcher | None = None  # A parser matches stop strings itself.
        if spec and spec.needs_parser:
            self._parser = ChatOutputParser(spec, stops, include_stop=self._include_stop)
        elif stops:
            self._stop_matcher = StopStringMatcher(stops, include_stop=self._include_stop)
        self._texts: list[str] = []
        self._events: list[OutputEvent] = []
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprobs] | None = None if sequence.params.logprobs is None else []
        self._prompt_logprobs: list[TokenLogprobs] | None = None

    def add_output(self, output: SequenceOutput) -> None:
        """If this finishes the choice and `output` has no finish reason, the caller must abort the sequence.

        Tokens that follow a stop string are removed from `output`, so that metrics do not count them.
        """
        if output.cached_tokens is not None and not self.num_tokens:  # A resumed choice keeps its count.
            self.cached_tokens, self._prompt_logprobs = output.cached_tokens, output.prompt_logprobs
        if self._is_prompt_only and not output.error:
            self.finish_reason = "length"
            return
        if output.logprobs and self._logprobs is not None:
            self._logprobs += output.logprobs
        for count, token_id in enumerate(output.token_ids, 1):
            self.num_tokens += 1
            self._token_ids.append(token_id)
            if output.finish_reason == "stop" and token_id in self.sequence.params.stop_token_ids:
                self.stop_reason = token_id if token_id in self._params.stop_token_ids else None
                if not self._include_stop:
                    break
            text = self._detokenizer.add_token(token_id)
            if not self._token_stops:  # Parsing can wait for `take_delta`.
                self._texts.append(text)
                continue
            self._match_stops(self._token_stops, self._token_stops.placeholders.get(token_id, text))
            if self.finish_reason:
                output.token_ids = output.token_ids[:count]
                return
        if output.finish_reason:
            self.finish_reason, self.error = output.finish_reason, output.error
            if self._token_stops:
                self._match_stops(self._token_stops, self._detokenizer.flush())
            else:
                self._texts.append(self._detokenizer.flush())

    def take_delta(self) -> Delta:
        """Return the output that was added since the previous call."""
        text = "".join(self._texts)
        delta = Delta([ContentText(text)] if text else [], self._token_ids, self.finish_reason)
        self._texts, self._token_ids = [], []
        if self._parser:
            if self._token_stops:
                events, self._events = self._events, []
            else:
                events = self._parse_text(self._parser, text)
            delta.events = merge_events(events) if len(events) > 1 else events
            delta.finish_reason = self._parser.resolve_finish_reason(self.finish_reason)
        if self._token_stops and self._token_stops.placeholders:
            delta.events = _remove_placeholders(delta.events, self._token_stops)
        if self._logprobs is not None:
            logprobs, self._logprobs = self._logprobs[: len(delta.token_ids)], []
            delta.logprobs = decode_logprobs(delta.token_ids, logprobs, self.tokenizer)
        return delta

    def take_prompt_logprobs(self) -> list[Logprobs | None] | None:
        """They arrive with the first output, if they were requested."""
        logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        if logprobs is None:
            return None
        return decode_prompt_logprobs(self.sequence.prompt_token_ids, logprobs, self.tokenizer)

    @property
    def skipped_token_ids(self) -> frozenset[int]:
        """The special tokens that the text omits."""
        return self._detokenizer.skipped_ids

    def _match_stops(self, token_stops: SkippedTokenStops, text: str) -> None:
        """Add `text` to the output, and finish the choice if it completes a stop string."""
        can_stop = self.num_tokens > self.sequence.params.min_tokens and self.finish_reason != "error"
        if self._parser:
            self._events += self._parse_text(self._parser, text, can_stop=can_stop)
            matched_stop = self._parser.matched_stop
        else:
            matcher = self._stop_matcher
            assert matcher is not None
            self._texts.append(matcher.add_text(text, can_stop=can_stop, is_last=bool(self.finish_reason)))
            matched_stop = matcher.matched_stop
        if matched_stop:
            self.finish_reason, self.stop_reason = "stop", token_stops.original_stops[matched_stop]

    def _parse_text(
        self, parser: ChatOutputParser, text: str, *, can_stop: bool = False
    ) -> list[OutputEvent]:
        is_last, is_truncated = self.finish_reason is not None, self.finish_reason in ("length", "error")
        return parser.parse_text(text, is_last=is_last, is_truncated=is_truncated, can_stop=can_stop)


def _remove_placeholders(events: list[OutputEvent], stops: SkippedTokenStops) -> list[OutputEvent]:
    remaining: list[OutputEvent] = []
    for event in events:
        if not isinstance(event, ToolCallStart):
            event.text = stops.remove_placeholders(event.text)
            if not event.text:
                continue
        remaining.append(event)
    return merge_events(remaining) if 1 < len(remaining) < len(events) else remaining
