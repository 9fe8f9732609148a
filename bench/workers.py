"""Starts the benchmarks' workers, which speak the protocol of tests/harness/process.py."""
import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Iterator, Mapping, Optional, Sequence

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from harness import process  # noqa: E402
from harness.paths import BUILD_DIR  # noqa: E402

Answer = process.Answer
WorkerError = process.WorkerError


def built(name: str) -> str:
    if not (BUILD_DIR / name).exists():
        raise WorkerError(f"{BUILD_DIR / name} is not built; run make, or set BUILD_DIR")
    return str(BUILD_DIR / name)


def in_quota(*options: str) -> list[str]:
    return [built("gpuquota"), "run", *options, "--"]


class Worker(process.Worker):
    def __init__(self, command: Sequence[str], settings: Optional[Mapping[str, str]] = None) -> None:
        super().__init__(command, {**os.environ, **(settings or {})}, timeout=30)


def finish(workers: Sequence[Worker]) -> None:
    """Ends the workers, and waits until they are off the GPU."""
    for worker in workers:
        worker.close_stdin()
    for worker in workers:
        worker.close(grace=5)


@contextlib.contextmanager
def private_quotas() -> Iterator[Path]:
    """Keeps the benchmark's quotas apart from the user's."""
    with tempfile.TemporaryDirectory(prefix="gpuquota-bench-") as folder:
        os.environ["GPUQUOTA_DIR"] = folder
        os.environ["XDG_STATE_HOME"] = folder
        yield Path(folder)


def save_json(path: Optional[Path], report: Answer) -> None:
    if path:
        path.write_text(json.dumps(report, indent=1) + "\n")
