import pytest

from pagetide.inputs.tokenizer import Tokenizer
from pagetide.models.hub import locate_model
from tests.support.servers import MODEL


@pytest.fixture(scope="session")
def folder():
    return locate_model(MODEL, weights=False)


@pytest.fixture(scope="session")
def tokenizer(folder):
    return Tokenizer(folder)
