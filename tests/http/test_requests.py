import asyncio

import pytest

from pagetide.http.errors import ApiError
from pagetide.http.requests import read_body

pytestmark = pytest.mark.unit

JSON_HEADERS = {"Content-Type": "Application/JSON; charset=utf-8"}


def read_chunks(chunks, headers=JSON_HEADERS, *, stalls=False, **options):
    async def iterate_chunks():
        for chunk in chunks:
            yield chunk
        if stalls:
            await asyncio.Future()

    return asyncio.run(read_body(headers, iterate_chunks(), max_bytes=8, **options))


def test_read_body_joins_chunks_reports_their_sizes_and_strips_the_bom():
    sizes = []
    assert read_chunks([b"\xef\xbb", b"\xbf[1", b"23]"], on_chunk=sizes.append) == b"[123]"
    assert sizes == [2, 3, 3]


@pytest.mark.parametrize(
    "chunks, options, expected_status",
    [
        ([b"{}"], {"headers": {"Content-Type": "text/plain"}}, 400),
        ([], {"headers": JSON_HEADERS | {"Content-Length": "9"}}, 413),
        ([b"12345", b"6789"], {}, 413),
        ([b"{"], {"stalls": True, "timeout": 0}, 408),
    ],
)
def test_read_body_enforces_media_type_size_and_timeout(chunks, options, expected_status):
    with pytest.raises(ApiError) as error:
        read_chunks(chunks, **options)
    assert error.value.status == expected_status
