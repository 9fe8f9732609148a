"""Finds, copies and damages ledger files."""

import contextlib
import os
import subprocess
import threading
from pathlib import Path

PARENT_AT, GPUS_AT, GPU_SIZE, MEMBERS_AT, MEMBER_SIZE, PID_IN_MEMBER = 1744, 8192, 256, 16384, 192, 40
ROWS_AT, LEDGER_SIZE = 294912, 13139968


def ledger_path(name="q"):
    return Path(os.environ["GPUQUOTA_DIR"]) / f"{name}.ledger"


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
