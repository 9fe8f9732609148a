"""What a test needs of the machine. Where that is missing it skips, but with CI=true it fails."""

import functools
import os

import pytest

from .machine import NEW_PID_NAMESPACE
from .process import run

# conftest.py checks this mark. A test that needs root says so by using a PrivateHost.
needs_namespaces = pytest.mark.needs_namespaces


def require(is_met, reason):
    if not is_met:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require_success(result, reason):
    """For a trial run that shows whether the machine allows something."""
    require(result.returncode == 0, f"{reason}: {result.stderr.strip()}")


@functools.cache
def trial(*prefix):
    return run(*prefix, "true")


def require_user_namespaces():
    require_success(trial(*NEW_PID_NAMESPACE), "cannot make user and PID namespaces here")
