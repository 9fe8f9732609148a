"""The builds for glibc 2.17: on that glibc, on this machine's, on aarch64 under qemu, and with musl."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from harness import CARD_MIB
from harness.deploy import filled
from harness.paths import BUILD_DIR, ROOT, TESTS
from harness.process import PLAIN_ENVIRONMENT, output, run

X86, ARM = (BUILD_DIR / "portable" / processor for processor in ("x86_64", "aarch64"))
FILL = "tests/deploy/fill-gpu"
PARTS_OF_LIBC = {"libc.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libm.so.6"}


def sysroot(build):
    return Path(os.environ.get("SYSROOTS", BUILD_DIR / "sysroots"), build.name,
                f"{build.name}-conda-linux-gnu/sysroot")


@pytest.fixture
def variables(tmp_path):
    return {**PLAIN_ENVIRONMENT, "GPUQUOTA_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}


@pytest.mark.parametrize("build", [X86, ARM], ids=lambda build: build.name)
@pytest.mark.parametrize("product", ["gpuquota", "libgpuquota.so"])
def test_nothing_is_needed_but_glibc_2_17(build, product):
    file = build / product
    versions = re.findall(r"Name: (\S+)", output(run("readelf", "--version-info", file)))
    assert max(tuple(map(int, name.removeprefix("GLIBC_").split("."))) for name in versions) <= (2, 17)
    dynamic = output(run("readelf", "--dynamic", file))
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert {name for name in needed if not name.startswith("ld-linux")} <= PARTS_OF_LIBC
    assert "PATH)" not in dynamic
    # A symbol that 2.17 lacks would be left without a version.
    symbols = output(run("readelf", "--wide", "--dyn-syms", file))
    assert not re.findall(r"GLOBAL +DEFAULT +UND [^@\n]+$", symbols, re.M)


def test_a_run_in_a_root_that_has_only_glibc_2_17(host):
    root = host.path("/run/root")
    shutil.copytree(sysroot(X86) / "lib64", root / "lib64", symlinks=True,
                    ignore=shutil.ignore_patterns("*.a", "gconv", "locale"))
    for folder in "proc", "tmp", "build":
        (root / folder).mkdir()
    output(host.run("mount", "--rbind", "/proc", "/run/root/proc"))
    output(host.run("mount", "--bind", "-o", "ro", X86, "/run/root/build"))
    inside = ["chroot", "/run/root"]
    assert "version 2.17" in output(host.run(*inside, "/lib64/libc.so.6"))

    limited = ["/build/gpuquota", "run", "--name", "old", "--memory", "2G", "--compute", "50", "--"]
    result = host.run(*inside, "/build/gpuquota-sim", "--", *limited, f"/build/{FILL}")
    assert output(result) == filled(2048)
    status = host.run(*inside, "/build/gpuquota", "status", "old", "--json")
    (quota,) = json.loads(output(status))["quotas"]
    assert sum(gpu["refusals"] for gpu in quota["gpus"]) > 0


def test_a_run_of_a_new_program_on_this_glibc(variables):
    program = "from harness import cuda; cuda.start(); print(cuda.code_of(cuda.alloc, 1 << 30), " \
              "cuda.code_of(cuda.alloc, 1 << 30))"
    result = run(X86 / "gpuquota-sim", "--", X86 / "gpuquota", "run", "--memory", "2G", "--", "python3", "-c",
                 program, env={**variables, "PYTHONPATH": str(TESTS)})
    assert output(result) == "0 2\n"


def test_two_copies_count_once(variables, tmp_path):
    copy = shutil.copy(X86 / "libgpuquota.so", tmp_path / "libcopy.so")
    preloads = {"LD_PRELOAD": f"{X86}/libgpuquota.so:{copy}", "GPUQUOTA_MEMORY": "2G"}
    assert output(run(X86 / "gpuquota-sim", "--", X86 / FILL, env={**variables, **preloads})) == filled(2048)


QEMU = ["qemu-aarch64", "-L", sysroot(ARM)]


def test_the_unit_tests_on_aarch64():
    output(run("ctest", "--test-dir", ARM, "--output-on-failure", "--no-tests=error", "-j2",
               env=os.environ, timeout=600))


def test_a_run_on_aarch64(variables, tmp_path):
    """Each program needs its own qemu, which as a program of this machine declines the preload, noisily."""
    machine = tmp_path / "machine"
    output(run(*QEMU, ARM / "gpuquota-sim", "--dir", machine))
    variables.update(GPUSIM_DIR=str(machine), LD_LIBRARY_PATH=f"{ARM}/sim",
                     LD_PRELOAD=f"{ARM}/sim/libgpusim.so")
    assert output(run(*QEMU, ARM / FILL, "64", env=variables)) == f"total {CARD_MIB} taken 64\n"
    limited = [ARM / "gpuquota", "run", "--name", "arm", "--memory", "0=2G", "--"]
    assert output(run(*QEMU, *limited, *QEMU, ARM / FILL, env=variables)) == filled(2048)

    # The ledger's layout is the same on both processors.
    status = run(X86 / "gpuquota", "status", tmp_path / "arm.ledger", "--json")
    (quota,) = json.loads(output(status))["quotas"]
    assert max(gpu["peak_bytes"] for gpu in quota["gpus"]) == (518 + 1472) << 20


def test_a_musl_program_without_a_gpu_is_unharmed(variables, tmp_path):
    """It starts, and its dlopen fails in musl's own words."""
    program = tmp_path / "fill-gpu"
    output(run("musl-gcc", "-o", program, ROOT / "tests/deploy/fill_gpu.c"))
    bare = run(program, env=variables)
    assert bare.returncode == 1 and "libcuda.so.1" in bare.stderr
    loaded = run(program, env={**variables, "LD_PRELOAD": f"{X86}/libgpuquota.so", "GPUQUOTA_MEMORY": "2G"})
    assert (loaded.returncode, loaded.stdout, loaded.stderr) == (bare.returncode, bare.stdout, bare.stderr)


def test_a_musl_program_is_limited(variables, tmp_path):
    """The simulator, like NVIDIA's libraries, is built for glibc, so it is lent a function and a loader."""
    (tmp_path / "ld-linux-x86-64.so.2").symlink_to("/lib/ld-musl-x86_64.so.1")
    variables["LD_LIBRARY_PATH"] = str(tmp_path)
    lent = tmp_path / "lent.c"
    lent.write_text("int pthread_atfork(); int __register_atfork(void *a, void *b, void *c) "
                    "{ return pthread_atfork(a, b, c); }")
    program = tmp_path / "fill-gpu"
    output(run("musl-gcc", "-rdynamic", "-o", program, ROOT / "tests/deploy/fill_gpu.c", lent))
    result = run(X86 / "gpuquota-sim", "--", X86 / "gpuquota", "run", "--memory", "2G", "--", program,
                 env=variables)
    assert output(result) == filled(2048)
