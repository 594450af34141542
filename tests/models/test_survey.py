"""The allowlist, docs/models.md and the installed transformers agree. `make survey` updates the first two."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pagetide.models.transformers_backend.allowlist import read_survey
from tests.survey.page import PAGE_PATH, update_page
from tests.survey.tokenizer_classes import list_tokenizer_classes


def test_survey_covers_the_installed_transformers():
    survey = read_survey()
    assert survey.transformers_version == transformers.__version__
    assert sorted([*survey.architectures, *survey.rejection_reasons]) == sorted(
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    assert survey.architectures.items() <= MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
    assert (survey.tokenizer_classes, survey.forced_tokenizer_types) == list_tokenizer_classes(
        survey.architectures
    )


def test_page_lists_the_survey_and_the_registry():
    page = PAGE_PATH.read_text()
    assert page == update_page(page, read_survey())
