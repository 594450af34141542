"""These need a GPU to themselves. With TRITON_INTERPRET=1 they are a dry run at tiny sizes."""

import pytest
import torch

from benchmarks.gpu import harness, models

MODELS = harness.select_by_mode(
    {"llama-8b": models.LLAMA_8B, "qwen-0.6b": models.QWEN_06B}, dry_run={"tiny": models.QWEN_06B}
)


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    if not (harness.IS_DRY_RUN or torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    return MODELS[request.param]
