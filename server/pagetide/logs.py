"""One log format for every process of a command."""

import logging
import os
import sys
import traceback


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("pagetide", "pagetide_kernels"):
        logging.getLogger(package).setLevel(logging.INFO)
    if not sys.stderr.isatty():  # Keep download progress bars out of log files.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def omit_error_text(record: logging.LogRecord) -> bool:
    """A log filter that keeps only an exception's type and traceback: its message may quote the request."""
    if record.exc_info and (error := record.exc_info[1]):
        frames = "".join(traceback.format_tb(error.__traceback__))
        record.exc_text = f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
        record.exc_info = None
    return True
