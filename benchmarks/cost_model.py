"""The section that compares the cost model's prediction of each step with the step's duration."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from benchmarks.context import BenchmarkContext, Row, run_load
from pagetide.bench.workloads import WORKLOADS, generate_seed
from pagetide.engine.core import Engine
from pagetide.engine.cost_model import StepWork

_WORKLOAD = replace(WORKLOADS["chat"], prompt_range=(16, 192), output_range=(8, 48))
_BATCH_SIZES = 1, 4, 32


def measure_prediction_error(context: BenchmarkContext) -> list[Row]:
    """The model is fitted on one load. Each step of a second is predicted before it is recorded."""
    engine = context.create_engine()
    _run_batches(engine)
    errors_by_kind: defaultdict[str, list[float]] = defaultdict(list)
    record_step = engine.cost_model.record_step

    def score_and_record_step(work: StepWork, seconds: float) -> None:
        errors_by_kind[_describe_step(work)].append(engine.cost_model.predict_seconds(work) / seconds - 1)
        record_step(work, seconds)

    engine.cost_model.record_step = score_and_record_step  # type: ignore[method-assign]
    _run_batches(engine)
    return [
        {
            "name": kind,
            "steps": len(errors),
            "mean_error": float(np.mean(errors)),
            "absolute_error_p50": float(np.median(np.abs(errors))),
            "absolute_error_p90": float(np.quantile(np.abs(errors), 0.9)),
        }
        for kind, errors in sorted(errors_by_kind.items())
    ]


def _run_batches(engine: Engine) -> None:
    for batch_size in _BATCH_SIZES:
        run_load(
            engine, replace(_WORKLOAD, num_requests=batch_size).build_load(generate_seed()), temperature=1
        )


def _describe_step(work: StepWork) -> str:
    if work.tokens > work.sequences:
        return "with prefill"
    return "decode, " + ("1" if work.sequences == 1 else "2 to 8" if work.sequences <= 8 else "9 or more")
