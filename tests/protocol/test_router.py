"""The router protocol's wire format. The byte strings were captured from release 0.3.0."""

import msgspec
import pytest

from pagetide.protocol import router as protocol
from pagetide.protocol.prefix_index import PrefixHash
from pagetide.protocol.router import (
    Frame,
    FrameDecoder,
    LoadReport,
    ReplicaLoad,
    ResumeLogEntry,
    ResumeLogHeader,
    RoutedRequest,
    Usage,
)

pytestmark = pytest.mark.unit

LOAD = ReplicaLoad(
    num_sequences=1,
    free_sequences=2,
    free_tokens=3,
    cache_capacity_tokens=4,
    preemption_threshold=5,
    fingerprint="f00d",
    is_draining=True,
    num_pending_prompt_tokens=6,
    prefill_seconds_per_token=0.5,
)
MESSAGES = {
    "default request": (
        RoutedRequest(b"{}"),
        b"\x86\xa4body\xc4\x02{}\xa8priority\x00\xa6prefix\x90\xa7journal\xc4\x00\xacprefill_only\xc2"
        b"\xa6lender\xa0",
    ),
    "full request": (
        RoutedRequest(
            body=b"{}",
            priority=-1,
            prefix_hashes=[PrefixHash(digest=70000, num_tokens=32), PrefixHash(digest=9, num_tokens=33)],
            resume_log=b"log\n",
            prefill_only=True,
            kv_producer="10.0.0.1:5600",
        ),
        b"\x86\xa4body\xc4\x02{}\xa8priority\xff\xa6prefix\x92\x92\xce\x00\x01\x11p \x92\t!"
        b"\xa7journal\xc4\x04log\n\xacprefill_only\xc3\xa6lender\xad10.0.0.1:5600",
    ),
    "load report": (
        LoadReport(load=LOAD, model_names=("chat", "alias"), prefix_hashes=[PrefixHash(70000, 32)]),
        b"\x83\xa4load\x89\xa9sequences\x01\xaefree_sequences\x02\xabfree_tokens\x03\xaccache_tokens\x04"
        b"\xaepreempts_below\x05\xabfingerprint\xa4f00d\xabis_draining\xc3\xadprompt_tokens\x06"
        b"\xb1seconds_per_token\xcb?\xe0\x00\x00\x00\x00\x00\x00\xabmodel_names\x92\xa4chat\xa5alias"
        b"\xa6prefix\x91\x92\xce\x00\x01\x11p ",
    ),
}
FRAMES = [
    (Frame(b"data", b"log\n", protocol.STATUS_PARTIAL), b"\x00\x00\x04\x00\x00\x00\x04\x00\x00\x00datalog\n"),
    (Frame(b"", b"", protocol.STATUS_PARTIAL), bytes(10)),
    (Frame(b"last", b"", 200), b"\xc8\x00\x04\x00\x00\x00\x00\x00\x00\x00last"),
    (Frame(b"", b"", protocol.STATUS_SHUTTING_DOWN), b"\xf7\x01\x00\x00\x00\x00\x00\x00\x00\x00"),
    (Frame(b"", b"", protocol.STATUS_ENGINE_FAILED), b"\xf4\x01\x00\x00\x00\x00\x00\x00\x00\x00"),
]


@pytest.mark.parametrize("message, encoded", MESSAGES.values(), ids=MESSAGES)
def test_message_encoding_matches_version_1(message, encoded):
    assert msgspec.msgpack.encode(message) == encoded
    assert msgspec.msgpack.decode(encoded, type=type(message)) == message


def test_resume_log_encoding_matches_version_1():
    records = [
        ResumeLogHeader(fingerprint="f00d", created=1700000000, seed=7),
        ResumeLogEntry(choice_index=0, token_ids=[5, 6], cached_tokens=16),
        ResumeLogEntry(choice_index=1, token_ids=[7], cached_tokens=0, is_last=True),
        ResumeLogEntry(choice_index=0, token_ids=[8]),
    ]
    assert msgspec.json.Encoder().encode_lines(records) == (
        b'{"fingerprint":"f00d","created":1700000000,"seed":7}\n'
        b"[0,[5,6],16,false]\n[1,[7],0,true]\n[0,[8],null,false]\n"
    )


def test_paths_and_statuses_match_version_1():
    assert (protocol.PATH_PREFIX, protocol.REPORTS_PATH) == ("/routed", "/routed/reports")
    assert protocol.MEDIA_TYPE == "application/msgpack"
    assert (protocol.STATUS_NO_CAPACITY, protocol.STATUS_WRONG_SERVER) == (429, 409)


@pytest.mark.parametrize("frame, encoded", FRAMES)
def test_frame_encoding_matches_version_1(frame, encoded):
    assert protocol.encode_frame(frame.payload, frame.metadata, frame.status) == encoded


def test_frame_decoder_accepts_any_chunking():
    data = b"".join(encoded for _, encoded in FRAMES)
    for chunk_size in range(1, len(data) + 1):
        decoder = FrameDecoder()
        chunks = [data[start : start + chunk_size] for start in range(0, len(data), chunk_size)]
        assert [frame for chunk in chunks for frame in decoder.feed(chunk)] == [frame for frame, _ in FRAMES]


def test_final_frame_carries_usage_in_version_2():
    assert protocol.encode_final_frame(b"last", Usage(prompt_tokens=3, cached_tokens=2, output_tokens=1)) == (
        b"\xc8\x00\x04\x00\x00\x00\x2e\x00\x00\x00last"
        b"\x83\xadprompt_tokens\x03\xadcached_tokens\x02\xadoutput_tokens\x01"
    )


@pytest.mark.parametrize("peer_versions", [None, "1", "2", "2,3", "3, 2"])
def test_check_peer_version_accepts_a_common_version(peer_versions):
    protocol.check_peer_version({protocol.VERSION_HEADER: peer_versions} if peer_versions else {})


@pytest.mark.parametrize("peer_versions", ["3,4", "12", "", "two"])
def test_check_peer_version_names_both_sides_versions(peer_versions):
    with pytest.raises(protocol.UnsupportedVersionError, match=f"local=1,2, peer={peer_versions}"):
        protocol.check_peer_version({protocol.VERSION_HEADER: peer_versions})
