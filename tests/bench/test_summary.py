import pytest

from pagetide.bench.responses import RequestRecord
from pagetide.bench.summary import Slo, summarize_run
from pagetide.bench.workloads import PromptSegment, Request

pytestmark = pytest.mark.unit

TOKEN = b'data: {"choices": [{"text": "a"}]}\r\n\r\n'
FINISH = b'data: {"choices": [{"text": "", "finish_reason": "length"}]}\n\n'
USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}\n\ndata: [DONE]\n\n'


def make_record(chunks, **fields):
    request = Request((PromptSegment(0, 10),), 3)
    return RequestRecord(
        request, 0, 10, **{"status": 200} | fields, chunk_times=list(chunks), chunks=list(chunks.values())
    )


def test_token_time_is_when_its_event_completes():
    chunks = {0.5: b": ping\n\n", 1: TOKEN[:9], 2: TOKEN[9:], 3: TOKEN, 6: TOKEN, 9: FINISH + USAGE}
    summary = summarize_run([make_record(chunks)])
    assert (summary.ttft_p50, summary.itl_p50, summary.itl_p99) == (2, 2, pytest.approx(2.98))
    assert (summary.prompt_tokens_per_second, summary.output_tokens_per_second) == (1, 0.3)


def test_goodput_excludes_slo_violations_and_failures():
    timings = (1, 2, 3), (3, 4, 5), (1, 2, 3.5)
    records = [make_record(dict.fromkeys(times, TOKEN) | {9: USAGE}) for times in timings]
    summary = summarize_run([*records, make_record({})], Slo(ttft=2, tpot=1))
    assert (summary.goodput, summary.slo_attainment, summary.requests_per_second) == (0.1, 0.25, 0.3)


@pytest.mark.parametrize(
    ("record", "failure"),
    [
        (
            make_record({1: TOKEN + USAGE.replace(b"3", b"2")}),
            "The server reported 2 output tokens, expected 3",
        ),
        (
            make_record({1: TOKEN + USAGE.replace(b"10", b"11")}),
            "The server reported 11 prompt tokens, expected 10",
        ),
        (make_record({1: TOKEN}), "The stream ended without usage"),
        (
            make_record({1: TOKEN + b'data: {"error": {"message": "No memory."}}\n'}),
            "Error in the stream: No memory",
        ),
        (make_record({1: b"Bad\ngateway\xff"}, status=502), "HTTP 502: Bad gateway\ufffd"),
        (make_record({1: TOKEN + USAGE}, connection_error="Reset"), "Reset"),
    ],
)
def test_failed_request_is_counted_and_adds_no_tokens(record, failure):
    summary = summarize_run([record, record])
    assert summary.failures == {failure: 2}
    assert (summary.failed, summary.output_tokens_per_second, summary.ttft_p50) == (2, 0, None)
