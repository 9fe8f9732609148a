"""Each way to install gives a gpuquota that limits a program with the checkout out of sight."""

import os
import platform
import shutil

import pytest
from harness.deploy import check_pip_installation, filled
from harness.host import STAGED_CLI, STAGED_LIBRARY, PrivateHost
from harness.paths import BUILD_DIR, CLI, ROOT
from harness.process import PLAIN_ENVIRONMENT, output, run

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


@pytest.fixture(scope="module", params=["checkout", "clone"])
def packages(request):
    if request.param == "checkout":
        return BUILD_DIR / "packages"
    clone = request.getfixturevalue("clone")
    output(make(clone, "package"))
    return clone / "build/packages"


@pytest.fixture
def host(tmp_path_factory):
    """It shares the temporary folders, where the clone is, and what dpkg needs."""
    shared = [tmp_path_factory.getbasetemp(), "/var"]
    with PrivateHost(tmp_path_factory.mktemp("host"), shared=shared) as host:
        for product in STAGED_CLI, STAGED_LIBRARY:
            host.path(product).unlink()
        yield host


def check_installation(host, prefix, sources):
    for folder in sources:
        host.hide(folder)
    limited = [f"{prefix}/bin/gpuquota", "run", "--memory", "3G", "--", "/stage/fill-gpu"]
    assert output(host.run("/stage/gpuquota-sim", "--", *limited, user="alice")) == filled(3072)
    assert f'"{prefix}/lib/gpuquota/libgpuquota.so"' in output(host.run(f"{prefix}/bin/gpuquota", "cdi"))
    for pattern in SHARED_FILES:
        share = host.path(f"{prefix}/share")
        (file,) = *share.glob(pattern), *share.glob(pattern + ".gz")
        assert file.stat().st_size and file.stat().st_mode & 0o044 == 0o044


def test_the_deb(host, packages):
    assert output(run("dpkg-deb", "--field", packages / DEB, "Recommends")) == "libmicrohttpd12\n"
    changes = host.overlay("/usr")
    host.overlay("/var")
    # Some machines are set to leave manuals out.
    output(host.run("dpkg", "--no-triggers", "--path-include=*", "--install", packages / DEB))
    assert output(host.run("dpkg", "--verify", "gpuquota")) == ""
    check_installation(host, "/usr", [packages.parent, ROOT])
    assert host.run("gpuquota", "cdi").stderr == ""
    output(host.run("dpkg", "--no-triggers", "--purge", "gpuquota"))
    assert output(host.run("find", changes, "-path", "*gpuquota*")) == ""


def test_the_tarball_runs_from_anywhere(host, packages):
    output(host.run("tar", "-C", "/run", "-xf", packages / f"{TARBALL}.tar.gz"))
    output(host.run("mv", f"/run/{TARBALL}", "/run/some where"))
    check_installation(host, "/run/some where", [packages.parent, ROOT])


def test_the_portable_wheel(host, packages):
    wheel = f"gpuquota-{VERSION}-py3-none-manylinux2014_{platform.machine()}.whl"
    check_pip_installation(host, packages / wheel, [packages.parent])


def test_make_install_from_a_clone(host, clone, tmp_path):
    output(make(clone, "install", "PREFIX=/run/opt", f"DESTDIR={tmp_path}"))
    output(host.run("cp", "-a", tmp_path / "run/opt", "/run"))
    check_installation(host, "/run/opt", [clone, ROOT])


def test_a_missing_micromamba_is_explained(tmp_path):
    for tool in "dirname", "uname", "nproc":
        (tmp_path / tool).symlink_to(shutil.which(tool))
    variables = {**PLAIN_ENVIRONMENT, "PATH": str(tmp_path), "BUILD_DIR": str(tmp_path)}
    result = run(ROOT / "scripts/portable", platform.machine(), env=variables)
    assert result.returncode == 1 and "takes micromamba, mamba or conda" in result.stderr
