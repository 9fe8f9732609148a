"""Finds, copies and damages ledger files."""

import collections
import contextlib
import functools
import json
import os
import subprocess
import threading
from pathlib import Path

from .paths import PROGRAMS
from .process import output, run

Field = collections.namedtuple("Field", "offset size")


@functools.cache
def field(name):
    """Where a field lies in a ledger. tests/system/programs/ledger_layout.c lists the names."""
    return Field(*json.loads(output(run(PROGRAMS / "ledger_layout")))[name])


def ledger_path(name="q"):
    return Path(os.environ["GPUQUOTA_DIR"]) / f"{name}.ledger"


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def set_field(path, name, data):
    assert len(data) <= field(name).size
    patch(path, field(name).offset, data)


def scramble(path, chance, times):
    """Overwrites random words among those that a quota with one process and one refusal uses."""
    start, gpu = field("header.layout").size, field("gpus[0]")
    regions = [(start, field("header.reserved").offset - start), (gpu.offset, 2 * gpu.size),
               field("slots[0]"), (field("failures[1]").offset, 256), field("rows[0][0]")]
    for _ in range(times):
        offset, size = chance.choice(regions)
        damage = chance.choice([b"\xff" * 8, chance.randbytes(4)])
        patch(path, offset + chance.randrange(size // 4) * 4, damage)


@contextlib.contextmanager
def shrinking(ledger):
    """Keeps cutting the ledger short and restoring it."""
    start, is_over = ledger.read_bytes()[:field("rows[0][0]").offset + 4096], threading.Event()

    def churn():
        while not is_over.wait(0.0002):
            os.truncate(ledger, 9000)
            patch(ledger, 0, start)
            os.truncate(ledger, field("file").size)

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
