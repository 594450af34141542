"""How the operator makes all replicas load the same commit of a Hub revision.

1. The pod template lists the models to pin in PAGETIDE_PINNING. It never contains a commit, so pinning
   replaces no pod.
2. A server with no commit resolves the revision, proposes the result at GET /commits, and waits. Only a
   server has the Hub token and may call the spec's mirror.
3. The operator stores the first proposal in the LLMService's status.
4. A pod annotation, projected into a file, delivers it to the waiting pods. A ConfigMap, read as
   PAGETIDE_COMMITS, delivers it to later pods, which therefore start without the operator.

Stored pod templates and servers of 0.3.0 depend on these names and formats.
"""

from typing import TypedDict

CONFIG_VARIABLE = "PAGETIDE_PINNING"  # A PinningConfig, as JSON.
COMMITS_VARIABLE = "PAGETIDE_COMMITS"  # Commits by model key, as JSON. The file has the same format.
PROPOSAL_PATH = "/commits"


class PinningConfig(TypedDict):
    models: list[str]  # Model keys.
    host: str
    port: int
    file: str


class CommitProposal(TypedDict):
    model: str  # A model key.
    commit: str


def get_model_key(model: str, revision: str | None) -> str:
    return f"{model}@{revision or 'main'}"
