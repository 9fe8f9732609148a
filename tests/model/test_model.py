"""Checks the ledger's protocol with spin, and that the checker notices when a safeguard is taken away."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).with_name("ledger.pml")


def search(folder, *definitions):
    """The verifier's report after a search that ends at the first error, or has covered every state."""
    shutil.copy(MODEL, folder)
    for command in (["spin", *(f"-D{word}" for word in definitions), "-a", MODEL.name],
                    ["cc", "-O1", "-w", "-DSAFETY", "-o", "pan", "pan.c"]):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    report = subprocess.run(["./pan", "-n", "-m100000", "-w22"], cwd=folder, capture_output=True, text=True)
    return report.stdout


@pytest.mark.parametrize("limit", [1, 2])
def test_the_protocol_holds_with_a_crash_at_every_step(tmp_path, limit):
    report = search(tmp_path, f"LIMIT={limit}")
    assert "errors: 0" in report
    assert not re.search("too small|not completed|out of memory", report)


@pytest.mark.parametrize("safeguard, limit", [
    ("VERSIONS", 2), ("BUFFERS", 2), ("VALIDATION", 2), ("GENERATIONS", 1)])
def test_each_safeguard_is_needed(tmp_path, safeguard, limit):
    report = search(tmp_path, f"LIMIT={limit}", f"BREAK_{safeguard}")
    assert "assertion violated" in report and "errors: 1" in report
