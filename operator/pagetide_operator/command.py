"""`pagetide operator`. Imports are deferred to `run`, so that other commands start quickly."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpu-image", required=True, help="The server's image for `gpus: 0`")
    parser.add_argument("--cuda-image", required=True, help="The server's image for GPUs")
    parser.add_argument("--router-image", required=True, help="The routers' image")
    parser.add_argument("--namespace", help="Watch only this namespace, which requires no ClusterRole")
    parser.add_argument("--default-cache", metavar="JSON", help="`spec.cache` for services that specify none")
    parser.add_argument(
        "--network-policy",
        metavar="JSON",
        type=json.loads,
        help="A list of NetworkPolicy peers: only these and its own routers may reach a service's servers",
    )
    parser.add_argument("--health-port", type=int, help="Serve /health and /metrics on this port")
    parser.add_argument("--log-format", choices=["text", "json"], default="text", help="Default: text")


def run(args: argparse.Namespace) -> None:
    import uvloop
    from kubernetes.aio.config import ConfigException
    from pydantic import ValidationError

    from pagetide_operator.api.v1alpha1.spec import Cache
    from pagetide_operator.controllers.handlers import run_operator
    from pagetide_operator.kube.client import TRANSIENT_ERRORS
    from pagetide_operator.logs import configure_logging
    from pagetide_operator.settings import Settings

    try:
        cache = Cache.model_validate_json(args.default_cache, extra="forbid") if args.default_cache else None
    except ValidationError as error:
        raise SystemExit(f"--default-cache is not a `spec.cache`: {error}") from None
    if not isinstance(args.network_policy, list | None):
        raise SystemExit("--network-policy must be a JSON list of peers.")
    configure_logging(as_json=args.log_format == "json")
    settings = Settings(args.cpu_image, args.cuda_image, args.router_image, cache, args.network_policy)
    try:
        uvloop.run(run_operator(settings, args.namespace, args.health_port))
    except ConfigException as error:
        raise SystemExit(
            f"The operator needs a cluster: run it in a pod, or set KUBECONFIG. {error}"
        ) from None
    except TRANSIENT_ERRORS as error:
        raise SystemExit(
            f"The operator cannot list its objects: check the CRD and its RBAC permissions. {error!r}"
        ) from None
