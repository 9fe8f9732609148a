"""A simulated machine with gpuquota on it: jobs under a quota, and the quota's own account of them."""

import json
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest

from .machine import BUILD_DIR, SANITIZER_RUNTIME, TIMEOUT, Machine, has_pid_namespaces

CLI = BUILD_DIR / "gpuquota"
LIBRARY = BUILD_DIR / "libgpuquota.so"
PROGRAMS = BUILD_DIR / "tests" / "system"
needs_namespaces = pytest.mark.skipif(not has_pid_namespaces(), reason="cannot make a PID namespace here")


def preloading(*libraries):
    """A prefix that puts libraries before those that are preloaded already."""
    return ["sh", "-c", 'LD_PRELOAD="$0:$LD_PRELOAD" exec "$@"', ":".join(map(str, libraries))]


def python(code):
    """A command that runs code with a worker's names."""
    return [sys.executable, "-c", f"import os; from harness import GIB, MIB, cuda, nvml, rm\n{code}"]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class Site(Machine):
    def __init__(self, folder, *options):
        super().__init__(folder, *options)
        self.logs = {}
        self.post = socket.socketpair()

    def __exit__(self, *details):
        super().__exit__(*details)
        for worker in self.logs:
            sys.stderr.writelines(line + "\n" for line in self.said(worker))  # shown if the test failed
            self.logs[worker].close()
        for end in self.post:
            end.close()

    def worker(self, *prefix, env=None):
        """Its stderr is kept for said(), and it can take part in pass_fd()."""
        log = tempfile.TemporaryFile()
        worker = super().worker(*prefix, env=env, stderr=log, pass_fds=[end.fileno() for end in self.post])
        self.logs[worker] = log
        return worker

    def job(self, *memory, name="q", before=(), inside=(), env=None):
        """A worker under `gpuquota run`, with one --memory for each size."""
        flags = [word for size in memory for word in ("--memory", size)]
        return self.worker(*before, CLI, "run", "--name", name, *flags, "--", *inside, env=env)

    def preloaded(self, **settings):
        """A worker with the library but without the CLI. MEMORY="4G" stands for GPUQUOTA_MEMORY=4G."""
        return self.worker(*preloading(LIBRARY, *filter(None, [SANITIZER_RUNTIME])),
                           env={f"GPUQUOTA_{name}": str(value) for name, value in settings.items()})

    def said(self, worker):
        return os.pread(self.logs[worker].fileno(), 1 << 20, 0).decode().splitlines()

    @staticmethod
    def kill(job):
        """Kills the Python process of a job, and waits for `run` to end."""
        os.kill(job("os.getpid()"), signal.SIGKILL)
        job.process.wait(TIMEOUT)

    def pass_fd(self, sender, receiver):
        """Moves the descriptor called `fd` from one worker to another, through SCM_RIGHTS."""
        out, back = (f"socket.socket(fileno=os.dup({end.fileno()}))" for end in self.post)
        sender(f"import socket; socket.send_fds({out}, [b'x'], [fd]); os.close(fd)")
        receiver(f"import socket; fd = socket.recv_fds({back}, 1, 1)[1][0]")

    def cli(self, *words, env=None, **run):
        return self.run(CLI, *words, env=env, **run)

    def json(self, *words, env=None):
        result = self.cli(*words, "--json", env=env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def quota(self, name="q"):
        [quota] = self.json("status", name)["quotas"]
        return quota

    def account(self, name="q", index=0):
        """What `status` says of the quota on the GPU with this NVML index."""
        [gpu] = [gpu for gpu in self.quota(name)["gpus"] if gpu["index"] == index]
        return gpu

    def count(self, name="q", index=0):
        return self.account(name, index)["used_bytes"]

    def holders(self):
        """What `status` says of the processes on GPU 0, in the form of figures()."""
        return {row["pid"]: row["used_bytes"] for row in self.account()["processes"] if row["used_bytes"]}

    def agreed(self, name="q", minor=0):
        """The quota's count, which must equal the driver's figures for all processes."""
        count = self.count(name, minor)
        assert count == sum(self.figures(minor).values())
        return count


def ledger_path(name="q"):
    return Path(os.environ["GPUQUOTA_DIR"]) / f"{name}.ledger"
