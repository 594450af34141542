"""The operator's log. A record about an LLMService includes its name, whichever module logs it."""

import logging
from contextvars import ContextVar

import kopf

from pagetide_operator.kube.watch_cache import NamespacedName

current_service: ContextVar[NamespacedName | None] = ContextVar("current_service", default=None)

_TEXT_FORMAT = "%(asctime)s %(levelname)s %(subject)s%(message)s"


def configure_logging(*, as_json: bool) -> None:
    def add_service(record: logging.LogRecord) -> bool:
        key = current_service.get()
        if not as_json:
            record.subject = f"{'/'.join(key)}: " if key else ""
        elif key:
            record.namespace, record.service = key.namespace, key.name
        return True

    kopf.configure(log_format=kopf.LogFormat.JSON)
    (handler,) = logging.getLogger().handlers
    handler.addFilter(add_service)
    if not as_json:
        handler.setFormatter(logging.Formatter(_TEXT_FORMAT))
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # It logs every handled event.
