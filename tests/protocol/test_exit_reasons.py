"""The operator reads the reason that a server reports, whatever the message has_reason."""

import pickle
import signal

import pytest

from pagetide import cli
from pagetide.errors import ExitReason, StartupError
from pagetide.protocol.exit_reasons import decode_startup_error, encode_startup_error, format_exit_message
from pagetide.subprocesses import get_exit_reason, print_crash
from pagetide_operator.controllers.llmservice.pod_errors import get_pod_error

pytestmark = pytest.mark.unit


def get_error(log):
    container = {"name": "server", "state": {"terminated": {"exitCode": 1, "message": log}}}
    return get_pod_error("server", {"metadata": {}, "status": {"containerStatuses": [container]}})


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        (ExitReason.MODEL_NOT_FOUND, "ModelNotFound"),
        (ExitReason.MODEL_GATED, "ModelGated"),
        (ExitReason.OUT_OF_MEMORY, "OutOfMemory"),
        (None, "ServerFailed"),
    ],
)
def test_operator_reads_reason_of_startup_error(monkeypatch, reason, expected):
    def fail(arguments):
        raise decode_startup_error(encode_startup_error(StartupError("Any text.", reason=reason)))

    monkeypatch.setattr("sys.argv", ["pagetide", "serve"])
    monkeypatch.setattr("pagetide.api.command.run", fail)
    with pytest.raises(SystemExit) as exit_info:
        cli.main()
    # Python prints a string exit code to stderr, and exits with status 1.
    assert get_error(f"Loading.\n{exit_info.value.code}\n") == (expected, "pagetide: Any text.")


def test_startup_error_keeps_reason_when_pickled():
    error = pickle.loads(pickle.dumps(StartupError("Any text.", reason=ExitReason.MODEL_GATED)))
    assert (str(error), error.reason) == ("Any text.", ExitReason.MODEL_GATED)


@pytest.mark.parametrize(
    ("returncode", "expected"), [(-signal.SIGKILL, "OutOfMemory"), (-signal.SIGSEGV, "ServerFailed")]
)
def test_only_sigkill_of_child_is_out_of_memory(returncode, expected):
    log = format_exit_message("The engine died.", get_exit_reason(returncode))
    assert get_error(log) == (expected, "The engine died.")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("CUDA out of memory."), "OutOfMemory"),
        (MemoryError(), "OutOfMemory"),
        (KeyError("x"), "ServerFailed"),
    ],
)
def test_reason_of_crash_survives_later_log_lines(capsys, error, expected):
    print_crash(error)
    assert get_error(f"{capsys.readouterr().err}The engine died.\n").reason == expected


def test_operator_ignores_unknown_reason():
    assert get_error("Any text. [reason=FromNewerServer]\n") == ("ServerFailed", "Any text.")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Model 'a/b' is gated: accept its licence on the Hub and set HF_TOKEN.", "ModelGated"),
        ("Model 'a/b' has no revision 'mian': check --revision.", "ModelNotFound"),
        ("Model 'a/b' is neither a folder nor on the Hub: check its spelling.", "ModelNotFound"),
        ("Out of memory: the weights need 2.00 GiB and 1.00 GiB is available.", "OutOfMemory"),
        ("The engine was killed (often for lack of memory) while starting.", "OutOfMemory"),
    ],
)
def test_operator_reads_messages_of_0_3_0(message, expected):
    assert get_error(f"pagetide: {message}\n").reason == expected
