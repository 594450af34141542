from pathlib import Path

import pytest

from pagetide.models.hub import limit_hub_timeouts

SHARING_SERVERS = {"api", "router"}


def pytest_configure():
    limit_hub_timeouts()  # Some tests reach the Hub through transformers, not through locate_model.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs a whole file, or a directory whose tests share servers, so that they start once."""
    for item in items:
        path = item.path.relative_to(Path(__file__).parent)
        group = path.parts[0] if path.parts[0] in SHARING_SERVERS else "-".join(path.with_suffix("").parts)
        item.add_marker(pytest.mark.xdist_group(group))
