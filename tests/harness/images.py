"""Builds container images on a PrivateHost, with podman and no registry."""

import shutil
from pathlib import Path

from .deploy import copy_libraries
from .paths import CLI, FILL, LIBRARY, ROOT
from .process import output

PODMAN = ["podman", "--root", "/run/store", "--runroot", "/run/state", "--tmpdir", "/run/scratch",
          "--storage-driver", "vfs", "--cgroup-manager", "cgroupfs", "--events-backend", "none"]
RELEASE = "/stage/release"
RECIPES = f"{RELEASE}/share/gpuquota/kubernetes"
CHART = f"{RELEASE}/share/gpuquota/helm/gpuquota"


def unpack_release(host):
    """The files of the tarball that the recipes use, from this build."""
    for file, folder in (CLI, "bin"), (LIBRARY, "lib/gpuquota"):
        host.path(f"{RELEASE}/{folder}").mkdir(parents=True)
        shutil.copy(file, host.path(f"{RELEASE}/{folder}"))
    shutil.copytree(ROOT / "deploy", host.path(f"{RELEASE}/share/gpuquota"))
    output(host.run("chmod", "-R", "a+rX", RELEASE))


def make_root(host, name, *programs):
    """A root folder with busybox, fill-gpu, and these of the machine's files with their libraries."""
    root = host.path(f"/stage/roots/{name}")
    for folder in "bin", "etc", "tmp":
        (root / folder).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    for program in FILL, shutil.which("busybox"):
        shutil.copy(program, root / "bin")
    for program in FILL, *programs:
        copy_libraries(program, root)
    for program in programs:
        target = root / Path(program).relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(program, target)
    for applet in "sh", "env", "sleep", "touch", "mv", "rm":
        (root / "bin" / applet).symlink_to("busybox")
    return root


def build(host, name, *flags):
    """Returns the path of the image's archive."""
    archive = f"/stage/{name.replace(':', '-')}.tar"
    output(host.run(*PODMAN, "build", "--pull=never", "--isolation=chroot", f"--tag=localhost/{name}",
                    *flags))
    output(host.run(*PODMAN, "save", f"--output={archive}", f"localhost/{name}"))
    host.path(archive).chmod(0o644)
    return archive


def build_from_root(host, name, root):
    folder = f"/stage/roots/{Path(root).name}"
    host.write(f"{folder}.Dockerfile", 'FROM scratch\nCOPY . /\nCMD ["sleep", "1d"]\n')
    return build(host, name, f"--file={folder}.Dockerfile", folder)
