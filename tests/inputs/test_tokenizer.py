import pytest

from pagetide.errors import StartupError
from pagetide.inputs.tokenizer import Tokenizer


@pytest.mark.parametrize("content, message", [(None, "has no tokenizer.json"), ("{", "is not a tokenizer")])
def test_tokenizer_rejects_a_missing_or_invalid_file(tmp_path, content, message):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(StartupError, match=message):
        Tokenizer(tmp_path)


def test_limit_check_encodes_only_a_prefix_of_an_oversized_text(tokenizer):
    spaces = " " * 200_000  # few tokens, and each chunk boundary splits one
    count = len(tokenizer.encode(spaces, add_special_tokens=False))
    assert not tokenizer.is_far_over_limit(spaces, count)
    assert tokenizer.is_far_over_limit(spaces, count // 3)
    assert tokenizer.is_far_over_limit("1" * 200_000 + "\ud800", count)  # encoding its end would raise
