"""What the tests of containers, Slurm and packages share."""

import re
import shutil

from . import CONTEXT_MIB
from .process import output, run

BLOCK_MIB = 64


def filled(limit_mib, taken_by_others_mib=0):
    """What fill-gpu prints under this limit."""
    room = limit_mib - taken_by_others_mib - CONTEXT_MIB
    return f"total {limit_mib} taken {room // BLOCK_MIB * BLOCK_MIB}\n"


def copy_libraries(program, root):
    for path in re.findall(r"(/\S+) \(0x", output(run("ldd", program))):
        target = root / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
