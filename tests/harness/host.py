"""A host of the test's own: mount, PID and network namespaces with their own /, /etc, /tmp and /dev/shm.

The build and the simulator are in /stage, where every user can reach them. Nothing is written to the machine.
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.machine import BUILD_DIR, SANITIZER_RUNTIME, TESTS, TIMEOUT, Worker

USERS = {"alice": 61001, "bob": 61002, "carol": 61003}
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
NAMESPACES = ["unshare", "--mount", "--net", "--pid", "--kill-child"]
SIMULATED = "/stage/gpuquota-sim --dir /stage/machine --"
TOTAL = "/stage/total"  # prints the MiB that CUDA shows on GPU 0, once a context fits
SETUP = r"""
set -eu
mount -t tmpfs -o mode=755 root "$1"
cd "$1"
mkdir etc dev proc tmp run home root stage var var/tmp old
for name in usr opt bin sbin lib lib64 sys; do
    if [ -L /$name ]; then cp -P /$name .
    elif [ -d /$name ]; then mkdir $name; mount --rbind /$name $name; fi
done
cp -a /etc/. etc
rm -f etc/ld.so.preload etc/gpuquota.conf
chmod 1777 tmp
mount --rbind /dev dev
mount -t tmpfs -o mode=1777 shm dev/shm
mount -t proc proc proc
pivot_root . old
umount -l /old
echo ready
read -r _
"""


@functools.cache
def plain_build():
    """ASan's runtime dies in sshd's sandbox and in a process that changes user, so these hosts go without."""
    if not SANITIZER_RUNTIME:
        return BUILD_DIR
    folder = BUILD_DIR / "unsanitized"
    for step in (["-S", TESTS.parent, "-B", folder],
                 ["--build", folder, "-j", "2", "--target", "gpuquota", "gpuquota_library"]):
        subprocess.run(["cmake", *step], check=True, stdout=subprocess.DEVNULL)
    return folder


class PrivateHost:
    def __init__(self, folder, init_environment=None):
        if os.geteuid() != 0 or subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
            pytest.skip("needs root with the right to make mount, PID and network namespaces")
        (folder / "root").mkdir()
        self.init = subprocess.Popen([*NAMESPACES, "sh", "-c", SETUP, "sh", folder / "root"], text=True,
                                     env={"PATH": PATH, **(init_environment or {})},
                                     stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.init.stdout.readline() == "ready\n"
        process = Path(f"/proc/{self.init.pid}")
        self.root = process / "root"
        assert self.root.stat().st_dev != Path("/").stat().st_dev
        self.enter = ["nsenter", f"--mount={process}/ns/mnt", f"--net={process}/ns/net",
                      f"--pid={process}/ns/pid_for_children"]
        self.workers = []
        self.furnish()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.init.communicate("\n")
        for worker in self.workers:
            worker.kill()
            worker.process.stdin.close()
            worker.process.stdout.close()

    def furnish(self):
        for file in plain_build() / "gpuquota", plain_build() / "libgpuquota.so", BUILD_DIR / "gpuquota-sim":
            shutil.copy(file, self.path("/stage"))
        shutil.copytree(BUILD_DIR / "sim", self.path("/stage/sim"), ignore=shutil.ignore_patterns("CMake*"))
        shutil.copytree(TESTS / "harness", self.path("/stage/harness"))
        self.write(TOTAL, f"#!/bin/sh\ncd /stage && exec {SIMULATED} {sys.executable} -c "
                          "'from harness import cuda; cuda.start(); print(cuda.memory_info()[1] >> 20)'\n")
        self.path(TOTAL).chmod(0o755)
        for name, uid in USERS.items():
            self.write("/etc/passwd", f"{name}:x:{uid}:{uid}::/home/{name}:/bin/sh\n", "a")
            self.write("/etc/shadow", f"{name}:*:19000::::::\n", "a")
            self.path(f"/home/{name}").mkdir()
            os.chown(self.path(f"/home/{name}"), uid, uid)
        self.check("chmod -R a+rX /stage /home && /stage/gpuquota-sim --dir /stage/machine")

    def path(self, path):
        return self.root / path.lstrip("/")

    def write(self, path, text, mode="w"):
        with open(self.path(path), mode, encoding="utf-8", newline="") as file:
            file.write(text)
        self.path(path).chmod(0o644)

    def preload(self, library="/stage/libgpuquota.so"):
        self.write("/etc/ld.so.preload", f"{library}\n/stage/sim/libgpusim.so\n")

    def prefix(self, user):
        return [*self.enter, *([f"--setuid={USERS[user]}", f"--setgid={USERS[user]}"] if user else [])]

    def run(self, script, user=None, env=None):
        return subprocess.run([*self.prefix(user), "sh", "-c", script], env={"PATH": PATH, **(env or {})},
                              stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIMEOUT)

    def check(self, script, user=None, env=None):
        result = self.run(script, user, env)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def total(self, before="", user=None, env=None):
        return int(self.check(f"{before} {TOTAL}", user, env))

    def worker(self, *command, user=None, env=None, **popen):
        worker = Worker([*self.prefix(user), *SIMULATED.split(), *command],
                        {"PATH": PATH, "PYTHONPATH": "/stage", **(env or {})}, **popen)
        self.workers.append(worker)
        return worker

    def allow_sudo(self, user):
        has_no_new_rights = "NoNewPrivs:\t1" in Path("/proc/self/status").read_text()
        if has_no_new_rights or os.statvfs("/usr").f_flag & os.ST_NOSUID:
            pytest.skip("setuid programs cannot raise their rights here")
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
