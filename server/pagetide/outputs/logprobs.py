"""Attaches decoded tokens to the engine's logprobs."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from pagetide.outputs.detokenizer import TokenDecoder
from pagetide.protocol.engine import TokenLogprobs

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


class Logprob(Struct, gc=False):  # A batch has millions, which the garbage collector need not traverse.
    logprob: float
    rank: int  # 1 for the most probable token
    decoded_token: str


# One position's entries by token id: first the actual token, then the top tokens.
Logprobs = dict[int, Logprob]


def decode_logprobs(
    token_ids: Iterable[int], logprobs: Iterable[TokenLogprobs], decoder: TokenDecoder
) -> list[Logprobs]:
    positions, decode_token = [], decoder.decode_token
    for token_id, entry in zip(token_ids, logprobs, strict=True):
        position = {token_id: Logprob(max(_MIN_LOGPROB, entry.logprob), entry.rank, decode_token(token_id))}
        for rank, (top_id, logprob) in enumerate(zip(entry.top_ids, entry.top_logprobs, strict=True), 1):
            clamped = logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
            position[top_id] = Logprob(clamped, rank, decode_token(top_id))
        positions.append(position)
    return positions


def decode_prompt_logprobs(
    token_ids: Sequence[int], logprobs: Iterable[TokenLogprobs], decoder: TokenDecoder
) -> list[Logprobs | None]:
    """The first token has no logprob."""
    return [None, *decode_logprobs(token_ids[1:], logprobs, decoder)]


def get_top_logprobs(position: Logprobs, count: int) -> list[tuple[int, Logprob]]:
    return sorted(position.items(), key=lambda item: item[1].rank)[:count]
