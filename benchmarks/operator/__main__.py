"""Times `kubectl apply` to the first token, then the operator with many LLMServices."""

import argparse
import json

from benchmarks.operator import cold_start, scalability
from tests.cluster.kubectl import OPERATOR_NAMESPACE, ROOT, create_restricted_namespace, install_chart


def get_control_image_megabytes():
    """Both archives are uncompressed, and the sandbox's is the bare base."""
    images = ROOT / ".cache/cluster/images"
    return round(((images / "control.tar").stat().st_size - (images / "sandbox.tar").stat().st_size) / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=3, help="Cold starts for each model source")
    parser.add_argument("--services", type=int, default=200, help="The number of LLMServices")
    parser.add_argument(
        "--idle-seconds", type=int, default=70, help="The default exceeds every periodic interval"
    )
    args = parser.parse_args()

    create_restricted_namespace(OPERATOR_NAMESPACE)
    install_chart()
    results = {"control_image_over_base_mb": get_control_image_megabytes()}
    results |= cold_start.measure_cold_starts(args.starts)
    print(json.dumps(results, indent=2), flush=True)
    print(json.dumps(scalability.measure_scalability(args.services, args.idle_seconds), indent=2))


main()
