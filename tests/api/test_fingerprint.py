from dataclasses import replace

from pagetide.api.resumption import compute_fingerprint, extend_fingerprint
from pagetide.config.engine import EngineConfig
from pagetide.config.speculative import SpeculativeConfig
from pagetide.config.text import TextConfig
from pagetide.inputs.processor import TextAssets
from pagetide.models.hub import locate_model
from pagetide.protocol.engine import EngineInfo
from tests.support.servers import MODEL


def test_fingerprint_depends_on_quantization_but_not_on_speculation():
    model_directory, config = (
        locate_model(MODEL, weights=False),
        EngineConfig(model=MODEL, load_format="dummy"),
    )
    text = TextAssets(model_directory, TextConfig())
    changes = {}, {"speculative_config": SpeculativeConfig(method="ngram")}, {"quantization": "int8"}
    baseline, speculative, quantized = (
        compute_fingerprint(model_directory, replace(config, **c), text) for c in changes
    )
    assert baseline == speculative != quantized


def test_fingerprint_depends_on_kv_cache_dtype():
    infos = [EngineInfo("cpu", "bfloat16", *[16] * 6, kv_cache_dtype=each) for each in ("bfloat16", "fp8")]
    assert [extend_fingerprint("hash", info) for info in infos] == ["hash/bfloat16", "hash/bfloat16/fp8"]
