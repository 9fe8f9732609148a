"""Adds the command and the library to the wheel that pyproject.toml describes.

They are compiled for this machine, unless WHEEL_PROGRAMS names a folder that has them. WHEEL_PLATFORM is then
their platform tag.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.install import install

SOURCE = Path(__file__).resolve().parent
# jansson is linked into the command, and its licence asks for its notice.
JANSSON_NOTICE = Path("/usr/share/doc/libjansson-dev/copyright")


def compile_programs(folder: str) -> None:
    try:
        subprocess.run(["cmake", "-S", str(SOURCE), "-B", folder, "-DGPUQUOTA_PARTS=src",
                        "-DCMAKE_C_FLAGS_RELWITHDEBINFO=-O2"], check=True)
        subprocess.run(["cmake", "--build", folder, "-j", str(len(os.sched_getaffinity(0)))], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        packages = " ".join((SOURCE / "scripts/packages/build").read_text().split())
        raise SystemExit(f"gpuquota cannot be compiled: {error}\n"
                         f"It needs these Debian packages, or their equivalents: {packages}") from None


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


class InstallWithPrograms(install):  # type: ignore[misc]
    """The command is the program itself, so it starts no Python."""

    def run(self) -> None:
        super().run()
        prefix, programs = Path(self.install_data), os.environ.get("WHEEL_PROGRAMS")
        with tempfile.TemporaryDirectory() as build:
            if not programs:
                compile_programs(build)
            copy(Path(programs or build, "gpuquota"), Path(self.install_scripts, "gpuquota"))
            # Not in lib, which pip install --target leaves out.
            copy(Path(programs or build, "libgpuquota.so"), prefix / "libexec/gpuquota/libgpuquota.so")
        if JANSSON_NOTICE.exists():
            copy(JANSSON_NOTICE, prefix / "share/doc/gpuquota/copyright.jansson")


[version] = re.findall(r"project\(gpuquota VERSION (\S+)", (SOURCE / "CMakeLists.txt").read_text())
platform = os.environ.get("WHEEL_PLATFORM") or sysconfig.get_platform()
with tempfile.TemporaryDirectory() as base:  # the default, build/, is CMake's
    setup(version=version, cmdclass={"install": InstallWithPrograms},
          options={"build": {"build_base": base}, "bdist_wheel": {"plat_name": platform}})
