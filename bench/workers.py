"""Starts the benchmarks' workers and talks to them: a line of words in, a line of JSON out."""
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, Iterator, Mapping, Optional, Sequence

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("BUILD_DIR") or HERE.parent / "build").resolve()
Answer = dict[str, Any]


class WorkerError(Exception):
    pass


def built(name: str) -> str:
    if not (BUILD / name).exists():
        raise WorkerError(f"{BUILD / name} is not built; run make, or set BUILD_DIR")
    return str(BUILD / name)


def in_quota(*options: str) -> list[str]:
    return [built("gpuquota"), "run", *options, "--"]


class Worker:
    def __init__(self, command: Sequence[str], settings: Optional[Mapping[str, str]] = None) -> None:
        self.command = " ".join(command)
        self.lines: queue.SimpleQueue[Optional[str]] = queue.SimpleQueue()
        self.process = subprocess.Popen(command, env={**os.environ, **(settings or {})}, text=True,
                                        stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        threading.Thread(target=self.read_lines, daemon=True).start()

    def read_lines(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith("{"):
                    self.lines.put(line)
                else:
                    sys.stderr.write(line)
        self.lines.put(None)

    def send(self, *words: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # receive() says how it ended
            os.write(self.process.stdin.fileno(), " ".join(map(str, words)).encode() + b"\n")

    def receive(self, patience: float = 30) -> Answer:
        try:
            line = self.lines.get(timeout=patience)
        except queue.Empty:
            raise WorkerError(f"no answer in {patience:.0f} s from: {self.command}") from None
        if line is None:
            raise WorkerError(f"ended with status {self.process.wait()}: {self.command}")
        answer: Answer = json.loads(line)
        return answer

    def ask(self, *words: object) -> Answer:
        self.send(*words)
        return self.receive()


def finish(workers: Sequence[Worker]) -> None:
    """Ends the workers, and waits until they are off the GPU."""
    for worker in workers:
        assert worker.process.stdin
        worker.process.stdin.close()
    for worker in workers:
        try:
            worker.process.wait(5)
        except subprocess.TimeoutExpired:
            os.killpg(worker.process.pid, signal.SIGKILL)
            worker.process.wait()


@contextlib.contextmanager
def private_quotas() -> Iterator[Path]:
    """Keeps the benchmark's quotas apart from the user's."""
    with tempfile.TemporaryDirectory(prefix="gpuquota-bench-") as folder:
        os.environ["GPUQUOTA_DIR"] = folder
        yield Path(folder)


def save_json(path: Optional[Path], report: Answer) -> None:
    if path:
        path.write_text(json.dumps(report, indent=1) + "\n")
