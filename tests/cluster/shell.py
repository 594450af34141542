"""`make cluster`: a shell beside the throwaway cluster, with the chart and the weights in place."""

import os

from tests.cluster.kubectl import OPERATOR_NAMESPACE, Namespace, create_restricted_namespace, install_chart

WELCOME = """
The cluster has no route out, so it cannot reach the Hub. SmolLM2-135M is on the claim "models":

  kubectl apply -f examples/volume.yaml
  kubectl get llmservices --watch

The cluster ends when you leave this shell.
"""

if __name__ == "__main__":
    print("Installing the chart...", flush=True)
    create_restricted_namespace(OPERATOR_NAMESPACE)
    install_chart()
    Namespace("default").create_models_claim()
    print(WELCOME, flush=True)
    # A start-up file could point KUBECONFIG back at a real cluster.
    os.execvpe("bash", ["bash", "--norc"], os.environ | {"PS1": "throwaway$ "})
