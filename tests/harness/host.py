"""A host of the test's own, for root and other users: mount, PID, network and UTS namespaces.

It shares the machine's programs (/usr and the like), the checkout and the build. It has a copy of /etc, and
its own /, /tmp, /run, /var, /home and /dev/shm. /stage holds a copy of the product, the simulator and this
package, which every user can reach.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .machine import PythonWorker, close_workers
from .needs import require, require_success, trial
from .paths import BUILD_DIR, FILL, PLAIN_BUILD_DIR, ROOT, SANITIZER_RUNTIME, SIMULATOR, TESTS
from .process import PLAIN_ENVIRONMENT, TIMEOUT, output, run

USERS = {"alice": 61001, "bob": 61002, "carol": 61003}
ALICE, BOB = USERS["alice"], USERS["bob"]
STAGED_CLI, STAGED_LIBRARY = "/stage/gpuquota", "/stage/libgpuquota.so"
SIMULATED = "/stage/gpuquota-sim --dir /stage/machine --"
TOTAL = "/stage/total"  # prints the MiB that CUDA shows on GPU 0, once a context fits
NAMESPACES = ["unshare", "--mount", "--net", "--uts", "--pid", "--kill-child"]
# The shell is PID 1. It reaps orphans, and ends with its input, so also if the test is killed.
SETUP = r"""
set -eu
mount -t tmpfs -o mode=755 root "$0"
cd "$0"
mkdir etc dev proc tmp run home root stage var var/lib var/tmp old
for name in usr opt bin sbin lib lib64 sys; do
    if [ -L /$name ]; then cp -P /$name .
    elif [ -d /$name ]; then mkdir $name; mount --rbind /$name $name; fi
done
cp -a /etc/. etc
rm -rf etc/ld.so.preload etc/gpuquota.conf etc/default/gpuquota-slurm etc/cdi
ln -s /run var/run
chmod 1777 tmp var/tmp
mount --rbind /dev dev
mount -t tmpfs -o mode=1777 shm dev/shm
mount -t proc proc proc
for shared; do mkdir -p ".$shared"; mount --bind "$shared" ".$shared"; done
pivot_root . old
umount -l /old
echo ready
cat
"""


def as_user(uid):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


class PrivateHost:
    """Use it in a `with` block, or as the fixture `host`. A `user` is a key of USERS, or None for root.

    `folder` is an empty one for its mount point and logs. `shared` names more of the machine's folders.
    ASan's runtime dies in sshd's sandbox and in a process that changes user, so /stage has the plain build
    unless `sanitized` is set.
    """

    def __init__(self, folder, init_environment=None, shared=(), sanitized=False):
        require(os.geteuid() == 0, "needs root")
        require_success(trial(*NAMESPACES), "cannot make namespaces here")
        require(sanitized or not SANITIZER_RUNTIME or PLAIN_BUILD_DIR != BUILD_DIR,
                "needs a build without sanitizers too; run make test-sanitized")
        self.folder, self.workers = folder, []
        self.environment = dict(PLAIN_ENVIRONMENT)
        if SANITIZER_RUNTIME:
            self.environment["ASAN_OPTIONS"] = "detect_leaks=0:verify_asan_link_order=0"
        (folder / "root").mkdir()
        self.init = subprocess.Popen(
            [*NAMESPACES, "sh", "-c", SETUP, folder / "root", ROOT, BUILD_DIR, *shared], text=True,
            env={**PLAIN_ENVIRONMENT, **(init_environment or {})}, umask=0o022,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.init.stdout.readline() == "ready\n"
        process = Path(f"/proc/{self.init.pid}")
        self.root = process / "root"
        assert self.root.stat().st_dev != Path("/").stat().st_dev
        self.enter = ["nsenter", f"--mount={process}/ns/mnt", f"--net={process}/ns/net",
                      f"--uts={process}/ns/uts", f"--pid={process}/ns/pid_for_children"]
        self.stage(BUILD_DIR if sanitized else PLAIN_BUILD_DIR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        close_workers(self.workers)
        self.init.communicate(timeout=TIMEOUT)

    def stage(self, build):
        for file in build / "gpuquota", build / "libgpuquota.so", SIMULATOR, FILL:
            shutil.copy(file, self.path("/stage"))
        shutil.copytree(BUILD_DIR / "sim", self.path("/stage/sim"), symlinks=True,
                        ignore=shutil.ignore_patterns("CMake*"))
        shutil.copytree(TESTS / "harness", self.path("/stage/harness"))
        self.write(TOTAL, f"#!/bin/sh\ncd /stage && exec {SIMULATED} {sys.executable} -S -c "
                          "'from harness import cuda; cuda.start(); print(cuda.memory_info()[1] >> 20)'\n")
        self.path(TOTAL).chmod(0o755)
        for name, uid in USERS.items():
            self.write("/etc/passwd", f"{name}:x:{uid}:{uid}::/home/{name}:/bin/sh\n", "a")
            self.write("/etc/shadow", f"{name}:*:19000::::::\n", "a")
            self.path(f"/home/{name}").mkdir()
            os.chown(self.path(f"/home/{name}"), uid, uid)
        self.check("chmod -R a+rX /stage /home && /stage/gpuquota-sim --dir /stage/machine")

    # Files

    def path(self, path):
        """The way from the test's process to a file on this host."""
        return self.root / str(path).lstrip("/")

    def write(self, path, text, mode="w"):
        with open(self.path(path), mode, encoding="utf-8", newline="") as file:
            file.write(text)
        self.path(path).chmod(0o644)

    def preload(self, *libraries):
        """Writes /etc/ld.so.preload, by default with the staged library."""
        names = [*(libraries or [STAGED_LIBRARY]), "/stage/sim/libgpusim.so"]
        self.write("/etc/ld.so.preload", "".join(f"{name}\n" for name in names))

    def hide(self, folder):
        """Puts an empty folder in the place of a shared one."""
        output(self.run("mount", "-t", "tmpfs", "-o", "mode=755", "empty", folder))

    def overlay(self, folder):
        """Keeps changes to a shared folder off the machine. Returns the folder that they go to."""
        scratch = f"/run/overlays{folder}"
        output(self.run("mkdir", "-p", f"{scratch}/upper", f"{scratch}/work"))
        layers = f"lowerdir={folder},upperdir={scratch}/upper,workdir={scratch}/work"
        require_success(self.run("mount", "-t", "overlay", "-o", layers, "overlay", folder),
                        "cannot mount an overlay here")
        return f"{scratch}/upper"

    # Processes

    def prefix(self, user=None):
        return [*self.enter, *([f"--setuid={USERS[user]}", f"--setgid={USERS[user]}"] if user else [])]

    def run(self, *command, user=None, env=None, **options):
        options.setdefault("input", "")
        return run(*self.prefix(user), *command, env={**self.environment, **(env or {})}, **options)

    def start(self, *command, user=None, env=None, **popen):
        return subprocess.Popen([*self.prefix(user), *map(str, command)], stdout=subprocess.PIPE, text=True,
                                env={**self.environment, **(env or {})}, **popen)

    def shell(self, script, user=None, env=None):
        return self.run("sh", "-c", script, user=user, env=env)

    def check(self, script, user=None, env=None):
        """The output of a script that must succeed."""
        return output(self.shell(script, user, env)).strip()

    def worker(self, *prefix, user=None, env=None):
        """A PythonWorker on the host's simulated GPUs."""
        worker = PythonWorker([*self.prefix(user), *SIMULATED.split(), *prefix],
                              {**self.environment, "PYTHONPATH": "/stage", **(env or {})},
                              self.folder / f"worker-{len(self.workers)}.log")
        self.workers.append(worker)
        return worker

    def total(self, before="", user=None, env=None):
        """The MiB that a new process sees on GPU 0. `before` is shell text that runs it."""
        return int(self.check(f"{before} {TOTAL}", user, env))

    def cli(self, *words, user=None, env=None):
        return self.run(*SIMULATED.split(), STAGED_CLI, *words, user=user, env=env)

    def json(self, *words, user=None):
        return json.loads(output(self.cli(*words, "--json", user=user)))

    def quota(self, name, user=None):
        [quota] = self.json("status", name, user=user)["quotas"]
        return quota

    # Logins

    def allow_sudo(self, user):
        has_no_new_rights = "NoNewPrivs:\t1" in Path("/proc/self/status").read_text()
        require(not has_no_new_rights and not os.statvfs("/usr").f_flag & os.ST_NOSUID,
                "setuid programs cannot raise their rights here")
        self.write("/etc/sudoers", f"Defaults !fqdn\n{user} ALL=(ALL) NOPASSWD: ALL\n")
        self.path("/etc/sudoers").chmod(0o440)

    def start_sshd(self, user, env=None):
        """Returns the command that logs in as the user, on this host's own loopback."""
        self.write("/stage/sshd.conf", "ListenAddress 127.0.0.1:2222\nHostKey /stage/host_key\nUsePAM no\n"
                                       "AuthorizedKeysFile /stage/key.pub\nStrictModes no\n"
                                       "PidFile /run/sshd.pid\n")
        loopback_up = ("import fcntl, socket, struct; "
                       "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))")
        self.check(f"""set -e
            {sys.executable} -c "{loopback_up}"
            for key in key host_key; do ssh-keygen -q -t ed25519 -N '' -f /stage/$key; done
            chmod 644 /stage/key.pub
            echo "[127.0.0.1]:2222 $(cat /stage/host_key.pub)" >/stage/known_hosts
            mkdir -m 755 /run/sshd
            /usr/sbin/sshd -f /stage/sshd.conf
            until [ -s /run/sshd.pid ]; do sleep 0.02; done""", env=env)
        return ("ssh -F none -i /stage/key -o BatchMode=yes -o UserKnownHostsFile=/stage/known_hosts "
                f"-p 2222 {user}@127.0.0.1")
