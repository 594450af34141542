"""Runs every causal `model_type` of transformers through the transformers backend: `make survey`.

It writes the backend's allowlist and the tables in docs/models.md. Given model types, it updates only those.
"""

import argparse
import json
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pagetide.models import resolve
from pagetide.models.transformers_backend.allowlist import (
    SURVEY_PATH,
    Survey,
    UnsupportedModelError,
    read_survey,
)
from pagetide.models.transformers_backend.analysis import FORWARD_FAILURE_CAUSE, analyze_model
from pagetide_kernels.reference import ReferenceKernels
from tests.support.transformers_models import (
    TOLERANCE,
    create_engine,
    create_small_config,
    measure_logprob_error,
    write_small_model,
)
from tests.survey.page import PAGE_PATH, update_page
from tests.survey.tokenizer_classes import list_tokenizer_classes


def find_rejection_reason(model_type, directory):
    """None if the backend's logprobs equal transformers'. The reference kernels need no compilation."""
    config = create_small_config(model_type)
    analyze_model(config.to_dict())
    model = write_small_model(directory, config)
    if model.config.model_type != config.model_type:
        return "it is a multimodal wrapper, whose text model the backend does not extract"
    fields = json.loads((directory / "config.json").read_bytes())
    with patch.object(resolve, "select_implementation", return_value=fields):
        engine = create_engine(directory, ReferenceKernels(torch.device("cpu"), torch.float32))
        if not measure_logprob_error(engine, model) <= TOLERANCE:
            return "its logprobs differ from transformers'"
    return None


def explain_failure(model_type, error):
    """A config that could not be shrunk may still be rejected for a reason that its defaults show."""
    if not _names_a_feature(error):
        print(f"{model_type}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
        try:
            analyze_model(transformers.CONFIG_MAPPING[model_type]().to_dict())
        except Exception as default_error:
            error = default_error
    return error.cause if _names_a_feature(error) else "it could not be verified on a small config"


def _names_a_feature(error):
    return isinstance(error, UnsupportedModelError) and not error.cause.startswith(FORWARD_FAILURE_CAUSE)


def run_survey(model_types, *, verbose):
    previous = read_survey()
    results = dict.fromkeys(previous.architectures) | previous.rejection_reasons
    for model_type in model_types:
        try:
            with tempfile.TemporaryDirectory() as directory:
                results[model_type] = find_rejection_reason(model_type, Path(directory))
        except Exception as error:
            if verbose:
                traceback.print_exc()
            results[model_type] = explain_failure(model_type, error)
        print(f"{model_type}: {results[model_type] or 'verified'}", flush=True)
    names = {key: name for key, name in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()) if key in results}
    return Survey(
        transformers.__version__,
        {key: name for key, name in names.items() if results[key] is None},
        {key: results[key] for key in names if results[key]},
        *list_tokenizer_classes({key for key in names if results[key] is None}),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    survey = run_survey(arguments.model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, verbose=arguments.verbose)
    SURVEY_PATH.write_text(json.dumps(survey._asdict(), indent=2) + "\n")
    PAGE_PATH.write_text(update_page(PAGE_PATH.read_text(), survey))


if __name__ == "__main__":
    main()
