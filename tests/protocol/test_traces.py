import subprocess
import sys

import pytest

from pagetide.protocol.traces import TraceError, read_trace

pytestmark = pytest.mark.unit

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
FIRST_ROW = "2023-11-16 18:17:03.5000000,4808,10\n"
PLAIN_CSV = HEADER + FIRST_ROW + "2023-11-16 18:17:05.0000000,34,8\n"
MOONCAKE = '{"timestamp": 500, "input_length": 600, "output_length": 5, "hash_ids": [0, 7]}\n'


@pytest.fixture
def parse_trace(tmp_path):
    def parse_trace(text):
        (tmp_path / "trace").write_bytes(text.encode())
        return read_trace(tmp_path / "trace")

    return parse_trace


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace(",", ";").replace(".", ","),
        PLAIN_CSV.replace(",", "\t"),
        "November's traffic,,\n,,\n" + PLAIN_CSV + ",,\n\n",
        PLAIN_CSV.replace("4808", '"4,808"').replace(",34,", ",34.0,"),
        PLAIN_CSV.replace("2023-11-16 18", "11/16/2023 6").replace("000000,", " PM,"),
        PLAIN_CSV.replace("2023-11-16", "01.02.23"),
        PLAIN_CSV.replace("2023-11-16 18:17:05.0000000", "2023-11-16T19:17:05+01:00"),
        "note,Generated Tokens,timestamp,ContextTokens\n"
        'second,8,2023-11-16 18:17:05,34\n"a, b",10,2023-11-16 18:17:03.5,4808\n',
    ],
)
def test_read_trace_accepts_spreadsheet_exports(parse_trace, text):
    assert parse_trace(text) == [(0, 4808, 10, ()), (1.5, 34, 8, ())]


def test_read_trace_keeps_mooncake_block_ids(parse_trace):
    later = MOONCAKE.replace("500", "2500").replace("7]", "9]")
    assert parse_trace(later + "\n" + MOONCAKE) == [(0, 600, 5, (0, 7)), (2, 600, 5, (0, 9))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + FIRST_ROW + "\n2023-11-16 18:17:05,many,8", "line 4: ContextTokens is 'many'"),
        (HEADER + "2023-11-16 18:17:05,34,0", "line 2: GeneratedTokens is '0'"),
        (HEADER + "2023-11-16 18:17:05,3.5,8", "line 2: ContextTokens is '3.5'"),
        (HEADER + "2023-11-16 18:17:05,4,808,10", "line 2 has 4 cells"),
        (HEADER + FIRST_ROW + "2023-11-16 18:17:05,34", "line 3 has 2 cells"),
        (HEADER + FIRST_ROW + '"2023-11-16 18:17:05,34,8\n' + FIRST_ROW, "line 3 is not CSV"),
        (HEADER + FIRST_ROW + "17:04.0,34,8", "line 3: TIMESTAMP is '17:04.0'"),
        (HEADER + "11/16/2023 18:17,34,8", "line 2: TIMESTAMP .* seconds"),
        (HEADER + "01/02/2024 23:59:59,1,1\n02/02/2024 00:00:01,1,1", "line 3: .* day or the month"),
        (HEADER, "contains no requests"),
        ("time,in,out\n1,2,3", "no header has the columns TIMESTAMP"),
        (MOONCAKE + '{"timestamp": 1}', "line 2 is missing 'input_length'"),
        (MOONCAKE + MOONCAKE[:30], "line 2 is not one JSON object"),
        (MOONCAKE.replace("500", "NaN"), "line 1: timestamp is nan"),
        (MOONCAKE.replace("7]", '"x"]'), "line 1: hash_ids"),
    ],
)
def test_read_trace_reports_invalid_line(parse_trace, text, message):
    with pytest.raises(TraceError, match=message):
        parse_trace(text)


def test_traces_module_imports_only_standard_library(pytestconfig):
    subprocess.run(
        [sys.executable, "-S", "-c", "import pagetide.protocol.traces"],
        cwd=pytestconfig.rootpath / "server",
        check=True,
    )
