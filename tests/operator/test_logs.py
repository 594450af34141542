import contextvars
import json
import logging

import pytest

from pagetide_operator.kube.watch_cache import NamespacedName
from pagetide_operator.logs import configure_logging, current_service

pytestmark = pytest.mark.unit


def test_json_log_record_includes_service_and_extra_fields(monkeypatch, capsys):
    def log_record():
        current_service.set(NamespacedName("team", "chat"))
        logging.getLogger("pagetide_operator").info('a "b"\nc', extra={"reason": "NoGPUFree"})

    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    configure_logging(as_json=True)
    contextvars.copy_context().run(log_record)

    fields = {"namespace": "team", "service": "chat", "reason": "NoGPUFree", "message": 'a "b"\nc'}
    assert fields.items() <= json.loads(capsys.readouterr().err).items()
