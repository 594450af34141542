import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pagetide.outputs.stop_strings import StopStringMatcher

pytestmark = pytest.mark.unit


def truncate_at_first_stop(text, stops, include):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if include else end - max(map(len, matches))], True
    return text, False


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4)), st.booleans())
def test_matcher_does_not_depend_on_chunk_boundaries(chunks, stops, include):
    matcher = StopStringMatcher(stops, include_stop=include)
    output = (
        "".join(matcher.add_text(chunk) for chunk in chunks if not matcher.matched_stop) + matcher.flush()
    )
    assert (output, bool(matcher.matched_stop)) == truncate_at_first_stop("".join(chunks), stops, include)


def test_matcher_buffers_only_a_partial_match():
    matcher = StopStringMatcher(["END"], include_stop=False)
    assert [matcher.add_text(chunk) for chunk in ["the E", "N", "TRY"]] == ["the ", "", "ENTRY"]
