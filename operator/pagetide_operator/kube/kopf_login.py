"""Kopf's credentials. It has its own HTTP session, apart from the Kubernetes client's."""

import dataclasses
import ssl
from typing import Any

import kopf


class _NonStrictConnectionInfo(kopf.ConnectionInfo):
    def as_ssl_context(self) -> ssl.SSLContext:
        """Accept a cluster CA without keyUsage, as `load_configuration` does."""
        context = super().as_ssl_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context


def load_connection_info(**kwargs: Any) -> kopf.ConnectionInfo | None:
    """Kopf's login handler, which it calls at start-up and again after each 401."""
    info = kopf.login_via_client(**kwargs)
    return info and _NonStrictConnectionInfo(**dataclasses.asdict(info))
