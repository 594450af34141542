"""`pagetide route`."""

import argparse
import os
import signal

from pagetide.config import options
from pagetide.config.http import read_keys_from_environment
from pagetide.config.router import RouterConfig
from pagetide.http.listener import Listener
from pagetide.logs import configure_logging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (--backend URL ... | --service NAME --namespace NAME) [options]"
    options.add_flags(parser, RouterConfig, "router")


def run(args: argparse.Namespace) -> int:
    config = options.build_config(RouterConfig, {"api_key": read_keys_from_environment()} | vars(args))
    configure_logging()
    # There is nothing to drain yet. In a container, PID 1 ignores a signal that has no handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))

    import uvloop  # Imported here, so that `--help` needs only the standard library.

    from pagetide.router.server import run_router

    with Listener(config.host, config.port) as listener:
        uvloop.run(run_router(config, listener))
    return 0
