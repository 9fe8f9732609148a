"""A one-node Kubernetes cluster of real programs, with the simulator as its GPU.

It runs on a PrivateHost, in a user namespace whose root is an unprivileged user of the machine. So the kernel
denies it the machine's cgroups and kernel parameters, and it ends with the host.
"""

import json
import os
import secrets
import subprocess
import time
from pathlib import Path

from .host import PrivateHost
from .needs import require_success, trial
from .paths import BUILD_DIR
from .process import TIMEOUT, output

TOOLS = Path(os.environ.get("KUBERNETES_TOOLS") or BUILD_DIR / "kubernetes").resolve()
NODE = "gpu-node"
FIRST_ID, ID_COUNT = 1 << 24, 1 << 16
STATE = "/var/lib/cluster"
KUBECONFIG = f"{STATE}/kubeconfig"
SIMULATOR_VARIABLES = ["GPUSIM_DIR=/machine", "LD_LIBRARY_PATH=/sim"]
SANDBOX_IMAGE = "localhost/pause:1"
INSIDE = r"""
set -eu
hostname "$0"
mount -t sysfs sys /mnt && mount --rbind /sys/fs/cgroup /mnt/fs/cgroup && mount --rbind /mnt /sys
mount --make-rshared /
ip link set lo up
ip link add cni0 up type bridge
ip address add 10.88.0.1/24 dev cni0
echo ready
cat
"""
CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{SANDBOX_IMAGE}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
cni.conf_dir = "{STATE}/cni"
containerd.snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{STATE}/spec.json"
options.NoNewKeyring = true
[plugins."io.containerd.nri.v1.nri"]
disable = false
plugin_request_timeout = "60s"
plugin_registration_timeout = "60s"
[plugins."io.containerd.internal.v1.opt"]
path = "{STATE}/opt"
"""
NETWORK = {"cniVersion": "1.0.0", "name": "pods", "plugins": [
    {"type": "bridge", "isGateway": True, "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"}}]}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "address": "127.0.0.1",
    "featureGates": {"KubeletInUserNamespace": True}, "cgroupsPerQOS": False, "enforceNodeAllocatable": [],
    "makeIPTablesUtilChains": False, "failSwapOn": False, "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "1Ki"}, "imageGCHighThresholdPercent": 100, "resolvConf": "",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"}, "volumePluginDir": f"{STATE}/volume-plugins",
}


class Cluster(PrivateHost):
    """`run` and `check` act as the machine's root on the host, and `on_node` inside the cluster."""

    def __init__(self, folder):
        require_success(trial("unshare", "--user"), "cannot make user namespaces here")
        super().__init__(folder, shared=[TOOLS])
        self.processes = {}

    def __exit__(self, *_):
        super().__exit__()
        for process in self.processes.values():
            process.communicate(timeout=TIMEOUT)

    def spawn(self, name, *command):
        with open(self.folder / f"{name}.log", "a") as log:
            self.processes[name] = self.start(*command, stdin=subprocess.PIPE, stderr=log)
        return self.processes[name]

    def confine(self):
        self.hide("/usr/local")
        self.check(f"""set -e
            mkdir -p /mnt /stage/tools /var/log {STATE}/cni
            mount --bind "$TOOLS" /stage/tools
            echo 127.0.0.1 localhost {NODE} >/etc/hosts
            chown -h {FIRST_ID}:{FIRST_ID} / /etc /root /run /var /var/* /usr/local {STATE}
            chmod -R a+rwX /stage/machine""", env={"TOOLS": str(TOOLS)})
        self.environment.update(HOME="/root", KUBECONFIG=KUBECONFIG, PATH=":".join(
            ["/stage/tools/conda/bin", "/stage/tools/debian/usr/bin", self.environment["PATH"]]))
        pid = int(self.spawn("user", "unshare", "--user", "sh", "-c", "echo $$; exec cat").stdout.readline())
        self.check(f"for map in uid gid; do echo 0 {FIRST_ID} {ID_COUNT} >/proc/{pid}/${{map}}_map; done")
        user = ["nsenter", f"--user=/proc/{pid}/ns/user"]
        init = self.spawn("init", "sh", "-c", 'echo $$; exec "$@"', "sh", *user, "unshare", "--mount",
                          "--net", "--uts", "--ipc", "--pid", "--fork", "--mount-proc",
                          "sh", "-c", INSIDE, NODE)
        namespaces = f"/proc/{int(init.stdout.readline())}/ns"
        assert init.stdout.readline() == "ready\n", self.log("init")
        self.inside = [*user, f"--mount={namespaces}/mnt", f"--pid={namespaces}/pid_for_children",
                       *(f"--{kind}={namespaces}/{kind}" for kind in ("net", "uts", "ipc"))]

    def serve(self, program, *flags):
        self.spawn(program, *self.inside, program, *flags)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()[-3000:]

    def wait(self, condition, what, explain=str):
        """Like wait_until, at a pace for conditions that start a program."""
        deadline = time.monotonic() + 3 * TIMEOUT
        while not (value := condition()):
            for name, process in self.processes.items():
                assert process.poll() is None, f"{name} ended: {self.log(name)}"
            assert time.monotonic() < deadline, f"gave up waiting for {what}: {explain()}"
            time.sleep(0.5)
        return value

    def boot(self, images):
        """`images` are archives on the host. The sandbox's must be among them."""
        self.confine()
        token = secrets.token_hex(16)
        self.write(f"{STATE}/tokens", f"{token},admin,admin,system:masters\n")
        self.write(f"{STATE}/cni/pods.conflist", json.dumps(NETWORK))
        self.write(f"{STATE}/kubelet.json", json.dumps(KUBELET))
        self.write(KUBECONFIG, json.dumps({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {
                "server": "https://127.0.0.1:6443", "certificate-authority": f"{STATE}/apiserver.crt"}}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}]}))
        output(self.on_node("openssl", "genrsa", "-out", f"{STATE}/accounts.key", "2048"))
        self.serve("etcd", f"--data-dir={STATE}/etcd")
        self.serve("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", f"--cert-dir={STATE}",
                   "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1",
                   "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.89.0.0/24",
                   f"--token-auth-file={STATE}/tokens", "--authorization-mode=RBAC",
                   "--disable-admission-plugins=ServiceAccount", "--service-account-issuer=https://localhost",
                   f"--service-account-key-file={STATE}/accounts.key",
                   f"--service-account-signing-key-file={STATE}/accounts.key",
                   "--kubelet-preferred-address-types=Hostname",
                   "--feature-gates=MutatingAdmissionPolicy=true",
                   "--runtime-config=admissionregistration.k8s.io/v1beta1=true")

        # Every container gets the simulated driver, as it would get the real one from NVIDIA's runtime.
        spec = json.loads(output(self.on_node("ctr", "oci", "spec")))
        spec["process"].update(env=SIMULATOR_VARIABLES, rlimits=[])
        spec["mounts"] += [{"source": f"/stage/{name}", "destination": f"/{name}", "options": ["bind"]}
                           for name in ("sim", "machine")]
        self.write(f"{STATE}/spec.json", json.dumps(spec))
        self.write(f"{STATE}/containerd.toml", CONTAINERD)
        self.serve("containerd", f"--config={STATE}/containerd.toml")
        self.wait(lambda: self.on_node("ctr", "version").returncode == 0, "containerd")
        for image in images:
            output(self.on_node("ctr", "-n", "k8s.io", "images", "import", "--snapshotter=native", image))

        self.wait(lambda: self.on_node("kubectl", "get", "--raw=/readyz").returncode == 0, "the API server",
                  lambda: self.log("kube-apiserver"))
        client = f"--kubeconfig={KUBECONFIG}"
        for program in "kube-controller-manager", "kube-scheduler":
            self.serve(program, client, "--leader-elect=false", "--secure-port=0")
        self.serve("kubelet", client, f"--config={STATE}/kubelet.json", "--node-ip=10.88.0.1",
                   "--node-labels=nvidia.com/gpu.present=true")
        self.wait(lambda: " Ready " in self.kubectl("get", "nodes"), "the node", lambda: self.log("kubelet"))

    def on_node(self, *command, **options):
        return self.run(*self.inside, *command, **options)

    def kubectl(self, *words, **options):
        return output(self.on_node("kubectl", *words, **options))

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def apply(self, *objects):
        self.kubectl("apply", "--validate=strict", "-f", "-",
                     input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
