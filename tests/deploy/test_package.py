"""Each way to install gives a gpuquota that limits a program with the checkout out of sight."""

import os
import platform
import shutil

import pytest

from harness.deploy import BUILD_DIR, CLI, FILL, PLAIN_ENVIRONMENT, ROOT, Namespaces, filled, output, run

VERSION = output(run(CLI, "--version")).split()[1]
TARBALL = f"gpuquota-{VERSION}-linux-{platform.machine()}"
DEB = f"gpuquota_{VERSION}_{output(run('dpkg', '--print-architecture')).strip()}.deb"
SHARED_FILES = ["man/man1/gpuquota.1", "man/man5/gpuquota.conf.5", "bash-completion/completions/gpuquota",
                "zsh/*/_gpuquota", "fish/vendor_completions.d/gpuquota.fish", "gpuquota/slurm/task-prolog",
                "doc/gpuquota/copyright", "doc/gpuquota/install.md"]


def make(folder, *words):
    variables = {name: value for name, value in os.environ.items()
                 if not name.startswith(("MAKE", "MFLAGS", "BUILD", "CMAKE_FLAGS"))}
    return run("make", "-C", folder, *words, env=variables, timeout=1200, umask=0o077)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh") / "gpuquota"
    output(run("git", "clone", "--quiet", ROOT, folder))
    return folder


@pytest.fixture(scope="module", params=["checkout", "clone"])
def packages(request):
    if request.param == "checkout":
        return BUILD_DIR / "packages"
    clone = request.getfixturevalue("clone")
    output(make(clone, "package"))
    return clone / "build/packages"


@pytest.fixture
def machine():
    """Has the simulator and fill-gpu in /run/test."""
    with Namespaces(["/run", "/dev/shm"]) as machine:
        shutil.copytree(BUILD_DIR / "sim", machine.path("/run/test/sim"),
                        ignore=shutil.ignore_patterns("CMakeFiles"))
        for program in FILL, BUILD_DIR / "gpuquota-sim":
            shutil.copy(program, machine.path("/run/test"))
        yield machine


def check_installation(machine, prefix, sources):
    for folder in sources:
        output(machine.run("mount", "-t", "tmpfs", "tmpfs", folder))
    as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    limited = [f"{prefix}/bin/gpuquota", "run", "--memory", "3G", "--", "/run/test/fill-gpu"]
    assert output(machine.run(*as_nobody, "/run/test/gpuquota-sim", "--", *limited)) == filled(3072)
    assert f'"{prefix}/lib/gpuquota/libgpuquota.so"' in output(machine.run(f"{prefix}/bin/gpuquota", "cdi"))
    for pattern in SHARED_FILES:
        (file,) = machine.path(f"{prefix}/share").glob(pattern + "*")
        assert file.stat().st_size and file.stat().st_mode & 0o044 == 0o044


def test_the_deb(machine, packages):
    assert output(run("dpkg-deb", "--field", packages / DEB, "Recommends")) == "libmicrohttpd12\n"
    for folder in "usr", "var", "etc":
        machine.overlay(f"/{folder}", f"/run/{folder}")
    # Some machines are set to leave manuals out.
    output(machine.run("dpkg", "--no-triggers", "--path-include=*", "--install", packages / DEB))
    assert output(machine.run("dpkg", "--verify", "gpuquota")) == ""
    check_installation(machine, "/usr", [packages.parent, ROOT])
    assert machine.run("gpuquota", "cdi").stderr == ""
    output(machine.run("dpkg", "--no-triggers", "--purge", "gpuquota"))
    assert output(machine.run("find", "/run/usr/upper", "-path", "*gpuquota*")) == ""


def test_the_tarball_runs_from_anywhere(machine, packages):
    output(machine.run("tar", "-C", "/run", "-xf", packages / f"{TARBALL}.tar.gz"))
    output(machine.run("mv", f"/run/{TARBALL}", "/run/some where"))
    check_installation(machine, "/run/some where", [packages.parent, ROOT])


def test_make_install_from_a_clone(machine, clone, tmp_path):
    output(make(clone, "install", "PREFIX=/run/opt", f"DESTDIR={tmp_path}"))
    output(machine.run("cp", "-a", tmp_path / "run/opt", "/run"))
    check_installation(machine, "/run/opt", [clone, ROOT])


def test_a_missing_micromamba_is_explained(tmp_path):
    for tool in "dirname", "uname", "nproc":
        (tmp_path / tool).symlink_to(shutil.which(tool))
    variables = {**PLAIN_ENVIRONMENT, "PATH": str(tmp_path), "BUILD_DIR": str(tmp_path)}
    result = run(ROOT / "scripts/portable", platform.machine(), env=variables)
    assert result.returncode == 1 and "takes micromamba, mamba or conda" in result.stderr
