import json

import pytest

from pagetide.errors import InvalidRequestError
from pagetide.inputs.json_input import MAX_NODES, read_json

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("text", ["", '"', "\\", '\\"'])
def test_node_limit_ignores_brackets_in_strings(text):
    allowed = [text, text + "[{:" * MAX_NODES, [], *[{"a": 0}] * (MAX_NODES // 2 - 1)]
    assert read_json(json.dumps(allowed), "It") == allowed
    with pytest.raises(InvalidRequestError, match="more than 262144 arrays, objects and keys"):
        read_json(json.dumps([*allowed, []]), "It")


def test_lone_surrogate_is_rejected():
    with pytest.raises(InvalidRequestError, match="not valid JSON"):
        read_json('"\ud800"', "It")
