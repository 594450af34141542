"""How a server tells the operator why it exited: a tag such as `[reason=ModelGated]` ends a log line.

The kubelet copies the end of a failed container's log into its termination message, so neither the exit
status nor the pod template is involved. A tagged message also carries its reason between processes.
"""

import re
from typing import NamedTuple

from pagetide.errors import ExitReason, StartupError

_TAG = re.compile(r"\s*\[reason=(\w+)\]$", re.MULTILINE)
_REASONS = {reason.value: reason for reason in ExitReason}


class ExitMessage(NamedTuple):
    text: str
    reason: ExitReason | None


def format_exit_message(text: str, reason: ExitReason | None) -> str:
    return f"{text} {reason.tag}" if reason else text


def parse_exit_message(message: str) -> ExitMessage:
    """Strip the tags and return the last reason. A newer server's unknown reason is ignored."""
    reasons = [_REASONS[value] for value in _TAG.findall(message) if value in _REASONS]
    return ExitMessage(_TAG.sub("", message), reasons[-1] if reasons else None)


def encode_startup_error(error: StartupError) -> str:
    return format_exit_message(str(error), error.reason)


def decode_startup_error(message: str) -> StartupError:
    parsed = parse_exit_message(message)
    return StartupError(parsed.text, reason=parsed.reason)
