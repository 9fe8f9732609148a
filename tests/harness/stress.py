"""The seed and form that tests/stress/run was given, and how to start the stress programs."""

import json
import os

from .ledger import ledger_path
from .machine import preloading
from .paths import BUILD_DIR, SANITIZER_RUNTIME

SEED = int(os.environ.get("STRESS_SEED", 1))
IS_FULL = os.environ.get("STRESS_FORM") == "full"
STRESS = BUILD_DIR / "tests" / "stress"


def under_quota(machine, memory, *command, before=(), build=BUILD_DIR, env=None, **run):
    """Runs a command with the library alone, in the quota q."""
    libraries = [build / "libgpuquota.so", *filter(None, [build == BUILD_DIR and SANITIZER_RUNTIME])]
    settings = {"GPUQUOTA_MEMORY": memory, "GPUQUOTA_LEDGER": str(ledger_path()), **(env or {})}
    return machine.run(*before, *preloading(*libraries), *command, env=settings, **run)


def figures(name, done, expected_lines=("out of memory",)):
    """What a stress program printed, provided that it passed and the library said nothing unexpected."""
    unexpected = [line for line in done.stderr.splitlines()
                  if not any(text in line for text in expected_lines)]
    assert not unexpected and done.returncode == 0, "\n".join([f"seed {SEED}", *unexpected[:80]])
    with open(os.environ.get("STRESS_FIGURES", os.devnull), "a") as file:
        file.write(f"{name}: {done.stdout}")
    return json.loads(done.stdout)
