"""What the tests of top, metrics and doctor share."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
from harness import MIB
from harness.machine import BUILD_DIR, TIMEOUT
from harness.site import ledger_path

POD_UID = "0b1c2d3e-aaaa-bbbb-cccc-0123456789ab"
AWKWARD_NAME = 'a"b\\c\n\x1b[31m{x="y"}'
AWKWARD_SHOWN = 'a"b\\c??[31m{x="y"}'
ALICE, BOB = 61001, 61002
# Places in a ledger, from src/ledger/format.h.
PARENT_AT, GPUS_AT, GPU_SIZE, MEMBERS_AT, MEMBER_SIZE, PID_IN_MEMBER = 1744, 8192, 256, 16384, 192, 40
ROWS_AT, LEDGER_SIZE = 294912, 13139968


def can_mount():
    command = ["unshare", "--mount", "mount", "-t", "tmpfs", "none", "/dev/shm"]
    return os.geteuid() == 0 and subprocess.run(command, capture_output=True).returncode == 0


needs_root = pytest.mark.skipif(not can_mount(), reason="needs root, for other users and private mounts")


def as_user(uid):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


def hold(worker, mebibytes, gpu=0):
    """Makes a context and takes memory. Returns the PID."""
    return worker(f"cuda.start({gpu}); held = cuda.alloc({mebibytes * MIB}); os.getpid()")


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@contextlib.contextmanager
def shrinking(ledger):
    """Keeps cutting the ledger short and restoring it."""
    start, is_over = ledger.read_bytes()[:ROWS_AT + 4096], threading.Event()

    def churn():
        while not is_over.wait(0.0002):
            os.truncate(ledger, 9000)
            patch(ledger, 0, start)
            os.truncate(ledger, LEDGER_SIZE)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def copy_ledger(source, target):
    """Keeps the holes."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "--sparse=always", source, target], check=True)
    return Path(target)


def samples(report, name, **labels):
    """The samples of a metric in `metrics --json` that have these labels."""
    [family] = [family for family in report["metrics"] if family["name"] == name]
    return [sample for sample in family["samples"] if labels.items() <= sample["labels"].items()]


def value(report, name, **labels):
    [sample] = samples(report, name, **labels)
    return sample["value"]


def of_quota(report, name, quota="q", gpu="0"):
    return value(report, name, ledger=str(ledger_path(quota)), gpu=gpu)


def check_with_promtool(text):
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    series = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert series and len(series) == len(set(series)), "a series appears twice"


class Host:
    """A mount namespace with an empty /dev/shm, /run and /usr/local, an /etc of its own, and a copy of the
    build that every user can run."""

    def __init__(self, folder, holder):
        self.folder = folder
        self.cli = folder / "gpuquota"
        self.library = folder / "libgpuquota.so"
        self.enter = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt"]
        self.root = Path(f"/proc/{holder.pid}/root")
        self.env = {"PYTHONPATH": str(folder), "ASAN_OPTIONS": "detect_leaks=0:verify_asan_link_order=0"}

    def prefix(self, uid=0):
        user = as_user(uid) if uid else []
        simulator = [self.folder / "gpuquota-sim", "--dir", self.folder / "machine", "--"]
        return list(map(str, [*self.enter, "env", "-u", "GPUQUOTA_DIR", *user, *simulator]))

    def run(self, *command, uid=0):
        return subprocess.run([*self.prefix(uid), *map(str, command)], env={**os.environ, **self.env},
                              capture_output=True, text=True, timeout=TIMEOUT)

    def json(self, *words, uid=0):
        done = self.run(self.cli, *words, "--json", uid=uid)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)


@contextlib.contextmanager
def private_host():
    script = """set -e
        for place in /dev/shm /run /usr/local; do mount -t tmpfs none $place; done
        [ ! -d /tmp/vgpu ] || mount -t tmpfs none /tmp/vgpu
        mkdir /run/etc; cp -a /etc/passwd /etc/group /etc/ld.so.cache /etc/alternatives /run/etc
        mount --bind /run/etc /etc; echo ready; exec cat"""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        for file in "gpuquota", "libgpuquota.so", "gpuquota-sim":
            shutil.copy(BUILD_DIR / file, folder)
        shutil.copytree(BUILD_DIR / "sim", folder / "sim", symlinks=True,
                        ignore=shutil.ignore_patterns("CMakeFiles"))
        shutil.copytree(Path(__file__).parent, folder / "harness")
        subprocess.run([folder / "gpuquota-sim", "--dir", folder / "machine"], check=True)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        with subprocess.Popen(["unshare", "--mount", "sh", "-c", script], stdin=subprocess.PIPE,
                              stdout=subprocess.PIPE, text=True) as holder:
            assert holder.stdout.readline() == "ready\n"
            yield Host(folder, holder)
