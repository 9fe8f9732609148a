"""What the tests of containers, Slurm and packages share."""

import re
import shutil
import sys

from . import CONTEXT_MIB
from .paths import ROOT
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


def check_pip_installation(host, requirement, sources, **options):
    """Installs into a new virtual environment on the host, and uses that with the sources out of sight."""
    output(host.run(sys.executable, "-m", "venv", "/run/my env"))
    output(host.run("/run/my env/bin/pip", "install", "--no-index", requirement, **options))
    for folder in *sources, ROOT:
        host.hide(folder)
    output(host.run("rm", "-f", "/stage/gpuquota", "/stage/libgpuquota.so"))
    python = "/run/my env/bin/python"
    program = ("import gpuquota, subprocess\n"
               "with gpuquota.peak() as p:\n subprocess.run('/stage/fill-gpu')\n"
               "print(p.bytes >> 20, gpuquota.usage().bytes)")
    peak = CONTEXT_MIB + int(filled(3072).split()[-1])
    for command in ["/run/my env/bin/gpuquota"], [python, "-m", "gpuquota"]:
        limited = [*command, "run", "--memory", "3G", "--", python, "-c", program]
        assert output(host.run("/stage/gpuquota-sim", "--", *limited, user="alice")) == (
            f"{filled(3072)}{peak} 0\n")
    output(host.run("/run/my env/bin/pip", "uninstall", "--yes", "gpuquota"))
    assert output(host.run("find", "/run/my env", "-type", "f", "-path", "*gpuquota*")) == ""
