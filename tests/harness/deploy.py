"""What the tests of containers, Slurm and packages share: namespaces of their own, and fill-gpu."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from harness import CONTEXT_BYTES, MIB
from harness.machine import BUILD_DIR, TESTS, TIMEOUT

ROOT = TESTS.parent
CLI = BUILD_DIR / "gpuquota"
FILL = BUILD_DIR / "tests/deploy/fill-gpu"
CONTEXT_MIB = CONTEXT_BYTES // MIB
BLOCK_MIB = 64
CARD_MIB = 16384 * 63 // 64
PLAIN_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}


def filled(limit_mib, taken_by_others_mib=0):
    """What fill-gpu prints under this limit."""
    room = limit_mib - taken_by_others_mib - CONTEXT_MIB
    return f"total {limit_mib} taken {room // BLOCK_MIB * BLOCK_MIB}\n"


def run(*command, **options):
    defaults = {"capture_output": True, "text": True, "timeout": TIMEOUT, "env": PLAIN_ENVIRONMENT}
    return subprocess.run(list(map(str, command)), **{**defaults, **options})


def output(result):
    """The stdout of a command that must have succeeded."""
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


def copy_libraries(program, root):
    for path in re.findall(r"(/\S+) \(0x", output(run("ldd", program))):
        target = root / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)


class Namespaces:
    """A mount namespace, and any others that the flags of unshare name, with these folders emptied."""

    def __init__(self, emptied, *flags):
        if os.geteuid() != 0:
            pytest.skip("needs root, to make namespaces")
        unshare = ["unshare", "--mount", "--fork", "--kill-child", *flags]
        trial = run(*unshare, "true")
        if trial.returncode:
            pytest.skip(f"cannot make namespaces here: {trial.stderr.strip()}")
        # The shell reaps orphans, and ends with its input, so also if the test is killed.
        self.keeper = subprocess.Popen([*unshare, "sh", "-c", "echo ready; cat"],
                                       stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.keeper.stdout.readline()
        spaces = f"/proc/{self.keeper.pid}/ns"
        self.prefix = ["nsenter", f"--mount={spaces}/mnt", f"--net={spaces}/net", f"--uts={spaces}/uts"]
        if "--pid" in flags:
            self.prefix.append(f"--pid={spaces}/pid_for_children")
        for folder in emptied:
            output(self.run("mount", "-t", "tmpfs", "-o", "mode=1777", "tmpfs", folder))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.keeper.communicate(timeout=TIMEOUT)

    def run(self, *command, **options):
        return run(*self.prefix, *command, **options)

    def start(self, *command, **options):
        defaults = {"stdout": subprocess.PIPE, "text": True, "env": PLAIN_ENVIRONMENT}
        return subprocess.Popen([*self.prefix, *map(str, command)], **{**defaults, **options})

    def path(self, path):
        """The way from here to a file there."""
        return Path(f"/proc/{self.keeper.pid}/root{path}")

    def overlay(self, folder, scratch):
        """From now on, changes to the folder go to the scratch folder, which must be in a tmpfs."""
        output(self.run("mkdir", "-p", f"{scratch}/upper", f"{scratch}/work"))
        layers = f"lowerdir={folder},upperdir={scratch}/upper,workdir={scratch}/work"
        result = self.run("mount", "-t", "overlay", "-o", layers, "overlay", folder)
        if result.returncode:
            pytest.skip(f"cannot mount an overlay here: {result.stderr.strip()}")

    def quota(self, ledger):
        return json.loads(output(self.run(CLI, "status", ledger, "--json")))["quotas"][0]
