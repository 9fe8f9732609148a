"""Where the checkout and the built files are. BUILD_DIR names the build folder."""

import os
import subprocess
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
BUILD_DIR = Path(os.environ.get("BUILD_DIR") or ROOT / "build").resolve()
CLI = BUILD_DIR / "gpuquota"
LIBRARY = BUILD_DIR / "libgpuquota.so"
SIMULATOR = BUILD_DIR / "gpuquota-sim"
PROGRAMS = BUILD_DIR / "tests" / "system"
FILL = BUILD_DIR / "tests" / "deploy" / "fill-gpu"
# Code that gives a worker the checkout's Python module.
IMPORT_MODULE = f"import sys; sys.path.append({str(ROOT / 'python')!r}); import gpuquota\n"


def find_asan_runtime() -> str:
    needs = subprocess.run(["ldd", LIBRARY], capture_output=True, text=True).stdout
    return next((word for word in needs.split() if word.startswith("/") and "libasan" in word), "")


# The ASan runtime that the built library needs, or "" in a plain build.
SANITIZER_RUNTIME = find_asan_runtime()
# A build without sanitizers. `make test-sanitized` names the one that it has made first.
PLAIN_BUILD_DIR = Path(os.environ.get("PLAIN_BUILD_DIR") or BUILD_DIR).resolve()
