"""Loads the Kubernetes API client's configuration, for the router and the operator."""

import os

from kubernetes.aio import config
from kubernetes.aio.client import Configuration


def is_in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


async def load_configuration() -> Configuration:
    """Load the pod's ServiceAccount, or a kubeconfig outside a pod. Raise ConfigException without either."""
    configuration = Configuration()
    if is_in_cluster():
        config.load_incluster_config(configuration)  # It rereads the token every minute, as that rotates.
    else:
        await config.load_kube_config(client_configuration=configuration)
    # VERIFY_X509_STRICT rejects a cluster CA without keyUsage (older EKS, MicroK8s), which kubectl accepts.
    # The chain and the host name are still verified.
    configuration.disable_strict_ssl_verification = True
    return configuration
