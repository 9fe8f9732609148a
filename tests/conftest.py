"""The fixtures that all tests share."""

import compileall
import contextlib
import itertools
import os
import signal

import pytest

pytest.register_assert_rewrite("harness.machine", "harness.host")

from harness.host import PrivateHost  # noqa: E402
from harness.machine import Machine  # noqa: E402
from harness.needs import require_user_namespaces  # noqa: E402
from harness.paths import SANITIZER_RUNTIME, TESTS  # noqa: E402

# nohup and a shell's & leave these ignored, which children would inherit. A handler ends at exec.
for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, every worker would compile its modules anew."""
    compileall.compile_dir(TESTS / "harness", quiet=2)


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_namespaces"):
        require_user_namespaces()


@pytest.fixture(autouse=True)
def isolated_settings(tmp_path_factory, monkeypatch):
    """Keeps every test away from the user's quotas and history, and lets a sanitized library run anywhere."""
    for name in [name for name in os.environ if name.startswith("GPUQUOTA_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("COLUMNS", raising=False)
    # Not in tmp_path, which tests hand to the simulator or expect to be empty.
    monkeypatch.setenv("GPUQUOTA_DIR", str(tmp_path_factory.mktemp("quotas")))
    monkeypatch.setenv("GPUQUOTA_NODE_DIR", str(tmp_path_factory.mktemp("node")))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    if SANITIZER_RUNTIME:
        # Python and the shell leak by design. The unit tests are checked for leaks.
        # ASan's own handlers and core limit would hide what `run` does with signals and limits.
        monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0:verify_asan_link_order=0:"
                                           "handle_segv=0:handle_sigbus=0:disable_coredump=0")
        monkeypatch.setenv("UBSAN_OPTIONS", "print_stacktrace=1")


@pytest.fixture
def new_machine(tmp_path):
    """Makes simulated machines from gpuquota-sim's options, and ends their workers after the test."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        yield lambda *options: stack.enter_context(Machine(tmp_path / f"machine{next(numbers)}", *options))


@pytest.fixture
def machine(new_machine):
    return new_machine()


@pytest.fixture
def host(tmp_path):
    with PrivateHost(tmp_path) as private:
        yield private
