"""Fixtures that tests/inputs and tests/outputs share."""

import pytest

from pagetide.inputs.tokenizer import Tokenizer
from pagetide.models.hub import locate_model
from tests.support.servers import MODEL
from tests.support.tagged_model import write_tagged_tokenizer


@pytest.fixture(scope="session")
def model_directory():
    return locate_model(MODEL, weights=False)


@pytest.fixture(scope="session")
def tokenizer(model_directory):
    return Tokenizer(model_directory)


@pytest.fixture(scope="session", params=["tags are text", "tags are tokens"])
def chat_tokenizer(request, tokenizer, tmp_path_factory):
    if request.param == "tags are text":
        return tokenizer
    return Tokenizer(write_tagged_tokenizer(tmp_path_factory.mktemp("tagged")))
