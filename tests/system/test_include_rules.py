"""The check of the direction of includes passes what the layers allow, and fails on the rest."""

import subprocess

import pytest
from harness.paths import ROOT


def check(source, file, header, spelling=None):
    for name, text in (header, ""), (file, f"\n#include {spelling or f'<{header}>'}\n"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)
    return subprocess.run([ROOT / "scripts/includes.py", source], capture_output=True, text=True)


@pytest.mark.parametrize("file, header", [
    ("ledger/a.c", "util/b.h"), ("ledger/a.c", "ledger/format.h"), ("lib/memory/a.c", "lib/runtime/b.h"),
    ("lib/hooks/a.c", "lib/compute/b.h"), ("lib/hami_sync.c", "lib/memory/b.h"), ("cli/cmd/a.c", "node/b.h")])
def test_an_include_of_a_lower_layer_passes(tmp_path, file, header):
    done = check(tmp_path, file, header)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("file, header", [
    ("util/a.c", "ledger/b.h"), ("ledger/a.h", "nvidia/b.h"), ("nvidia/a.c", "config/b.h"),
    ("node/a.c", "cli/b.h"), ("lib/memory/a.c", "lib/compute/b.h"), ("lib/compute/a.c", "lib/memory/b.h"),
    ("lib/runtime/a.c", "lib/memory/b.h"), ("cli/run/a.c", "lib/memory/b.h"), ("lib/hooks/a.c", "node/b.h"),
    ("cli/cmd/a.c", "cli/cmd/b.h"), ("quota/a.c", "ledger/format.h"), ("lib/hooks/a.c", "nvidia/rm_abi.h")])
def test_any_other_include_fails(tmp_path, file, header):
    done = check(tmp_path, file, header)
    assert done.returncode == 1 and f"{file}:2: " in done.stderr and header in done.stderr


def test_a_relative_path_does_not_get_round_it(tmp_path):
    assert "only ledger may" in check(tmp_path, "quota/a.c", "ledger/format.h", '"../ledger/format.h"').stderr


def test_a_new_folder_must_be_given_a_layer(tmp_path):
    done = check(tmp_path, "new/a.c", "util/b.h")
    assert done.returncode == 1 and "new/a.c: is in no layer" in done.stderr
