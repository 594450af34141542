import signal
import socket

import pytest

from pagetide.inputs import grammar_check
from pagetide.inputs.grammar_check import TooComplexError

VALID, INVALID = 'start: "a"', "start: missing"
validate_uncached = grammar_check.validate_grammars.__wrapped__


def get_worker_process():
    """Return the process that the next validation uses."""
    assert validate_uncached((VALID,), "") == [""]
    process, _ = grammar_check._idle_workers[-1]
    return process


def test_worker_is_reused_after_an_invalid_grammar_and_sigterm():
    process = get_worker_process()
    process.send_signal(signal.SIGTERM)
    valid_error, invalid_error = validate_uncached((VALID, INVALID), "")
    assert valid_error == "" and "missing" in invalid_error
    assert get_worker_process() is process


def test_stack_overflow_kills_only_the_worker_and_prints_nothing(monkeypatch, capfd):
    monkeypatch.setattr(grammar_check, "_idle_workers", [])  # A new worker inherits the captured stderr.
    process = get_worker_process()
    rules = [f'rule{index}: "a" rule{index + 1}' for index in range(20_000)]
    with pytest.raises(TooComplexError):
        validate_uncached(("\n".join(["start: rule0", *rules, 'rule20000: "a"']),), "")
    assert process.returncode < 0 and get_worker_process() is not process
    assert capfd.readouterr().err == ""


def test_dead_idle_worker_is_replaced_under_a_default_socket_timeout(monkeypatch, request):
    monkeypatch.setattr(grammar_check, "_idle_workers", [])
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    socket.setdefaulttimeout(60)
    process = get_worker_process()
    process.kill()
    process.wait()
    assert get_worker_process() is not process
