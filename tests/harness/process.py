"""Runs commands, talks to long-lived worker processes, and waits for conditions.

The benchmarks use this module too, so it has types and does without pytest.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import Any, Callable, Mapping, Optional, Sequence, TextIO, TypeVar

# Seconds after which a test gives up. It is far above what any step takes, even on a busy machine.
TIMEOUT = 120
PLAIN_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
STDERR = 2

T = TypeVar("T")
Answer = dict[str, Any]


def run(*command: object, **options: Any) -> "subprocess.CompletedProcess[str]":
    """subprocess.run with captured text, a time-out, and by default none of the caller's variables."""
    options = {"capture_output": True, "timeout": TIMEOUT, "env": PLAIN_ENVIRONMENT, **options}
    return subprocess.run(list(map(str, command)), text=True, **options)


def output(result: "subprocess.CompletedProcess[str]") -> str:
    """The stdout of a command that must have succeeded."""
    assert result.returncode == 0, f"status {result.returncode}: {result.stdout}{result.stderr}"
    return result.stdout


def poll(read: Callable[[], T], accept: Callable[[T], object] = bool, timeout: float = TIMEOUT) -> T:
    """Reads until the value is accepted or the time is up, and returns the last value."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while not accept(value := read()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return value


def wait_until(condition: Callable[[], T], what: str = "the condition") -> T:
    """Returns the condition's first true value."""
    value = poll(condition)
    assert value, f"gave up waiting for {what}"
    return value


class WorkerError(Exception):
    """A worker failed, ended or gave no answer."""


class Worker:
    """A process that takes one request on each line of stdin, and answers with a line of "@" and a JSON
    object. Its stderr, and any other line of its stdout, go to the file `log`, or without one to stderr.
    """

    def __init__(self, command: Sequence[object], env: Mapping[str, str], log: Optional[Path] = None,
                 timeout: float = TIMEOUT, **popen: Any) -> None:
        self.command = list(map(str, command))
        self.log, self.timeout = log, timeout
        self.request = "(start)"
        self.answers: queue.SimpleQueue[Optional[str]] = queue.SimpleQueue()
        with self.open_log() as stderr:
            self.process = subprocess.Popen(self.command, env=env, stdin=subprocess.PIPE,
                                            stdout=subprocess.PIPE, stderr=stderr, text=True,
                                            errors="replace", start_new_session=True, **popen)
        threading.Thread(target=self.read_stdout, daemon=True).start()

    def open_log(self) -> TextIO:
        return open(self.log, "a") if self.log else open(STDERR, "w", closefd=False)

    def read_stdout(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith("@{"):
                    self.answers.put(line[1:])
                elif line.strip():
                    with self.open_log() as log:
                        log.write(line)
        self.answers.put(None)

    def send(self, *words: object) -> None:
        assert self.process.stdin
        self.request = " ".join(map(str, words))
        with contextlib.suppress(BrokenPipeError):  # receive() says how it ended
            os.write(self.process.stdin.fileno(), self.request.encode() + b"\n")

    def has_answered(self) -> bool:
        return not self.answers.empty()

    def receive(self, timeout: Optional[float] = None) -> Answer:
        timeout = timeout or self.timeout
        try:
            line = self.answers.get(timeout=timeout)
        except queue.Empty:
            raise WorkerError(f"no answer in {timeout:g} s to {self.describe()}") from None
        if line is None:
            self.answers.put(None)
            raise WorkerError(f"ended with status {self.process.wait(timeout)} during {self.describe()}")
        answer: Answer = json.loads(line)
        return answer

    def ask(self, *words: object) -> Answer:
        self.send(*words)
        return self.receive()

    def describe(self) -> str:
        return f"'{self.request}': {' '.join(self.command)}"

    def stderr(self) -> list[str]:
        """The lines of its log so far."""
        assert self.log
        return self.log.read_text(errors="replace").splitlines()

    def close_stdin(self) -> None:
        """Tells it to end."""
        assert self.process.stdin
        self.process.stdin.close()

    def finish(self) -> int:
        """Lets it end by itself, and returns its exit status."""
        self.close_stdin()
        return self.process.wait(self.timeout)

    def kill(self) -> None:
        """Kills only the process that was started, which may be a wrapper such as `gpuquota run`."""
        self.process.kill()
        self.process.wait()

    def close(self, grace: float = 0) -> None:
        """Gives it `grace` seconds to end by itself, then kills its whole process group."""
        self.close_stdin()
        try:
            self.process.wait(grace)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
