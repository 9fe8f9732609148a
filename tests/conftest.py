"""Keeps every test away from the user's own quotas, and lets a sanitized library run in ordinary programs."""

import contextlib
import itertools
import os
import signal

import pytest
from harness.machine import SANITIZER_RUNTIME
from harness.site import Site

# nohup and a shell's & leave these ignored, which children would inherit. A handler ends at exec.
for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def isolated_settings(tmp_path_factory, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GPUQUOTA_")]:
        monkeypatch.delenv(name)
    # Not in tmp_path, which tests hand to the simulator or expect to be empty.
    monkeypatch.setenv("GPUQUOTA_DIR", str(tmp_path_factory.mktemp("quotas")))
    if SANITIZER_RUNTIME:
        # Python and the shell leak by design. The unit tests are checked for leaks.
        monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0:verify_asan_link_order=0:handle_segv=0")
        monkeypatch.setenv("UBSAN_OPTIONS", "print_stacktrace=1")


@pytest.fixture
def new_machine(tmp_path):
    """Makes simulated machines from gpuquota-sim's options, and ends their workers after the test."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        yield lambda *options: stack.enter_context(Site(tmp_path / f"machine{next(numbers)}", *options))


@pytest.fixture
def machine(new_machine):
    return new_machine()
