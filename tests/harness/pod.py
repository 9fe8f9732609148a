"""A pod on a Cluster, with one container that runs a script."""

import re

HOLD = "fill-gpu {} /dev/shm/finish"  # a script that keeps so many MiB until Pod.finish


class Pod:
    def __init__(self, cluster, name, script="sleep 1d", annotations=None, namespace="default", spec=None,
                 **container):
        self.cluster, self.name, self.scope = cluster, name, f"--namespace={namespace}"
        self.manifest = {
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": name, "namespace": namespace, "labels": {"test": "pod"}, "annotations": {
                f"gpuquota.local/{key}": value for key, value in (annotations or {}).items()}},
            "spec": {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, **(spec or {}),
                     "containers": [{"name": "main", "image": "localhost/job:1",
                                     "command": ["sh", "-c", script], **container}]}}

    def create(self):
        self.cluster.apply(self.manifest)
        return self

    def read(self):
        return self.cluster.get(self.scope, "pod", self.name)

    def describe(self):
        return self.cluster.kubectl(self.scope, "describe", "pod", self.name)

    def wait(self, condition, what):
        return self.cluster.wait(condition, f"{what} of {self.name}", self.describe)

    def status(self):
        return self.read()["status"].get("containerStatuses", [{"state": {}}])[0]

    def state(self, name):
        return self.wait(lambda: self.status()["state"].get(name), f"the state {name}")

    def log(self):
        """The last line, once fill-gpu has printed it."""
        def read():
            text = self.cluster.on_node("kubectl", self.scope, "logs", self.name).stdout
            return re.findall(r"total .*\n", text)
        return self.wait(read, "the output")[-1]

    def execute(self, *command):
        self.state("running")
        return self.cluster.on_node("kubectl", self.scope, "exec", self.name, "--", *command)

    def finish(self):
        """The exit code of a pod that runs HOLD, which must have run until now."""
        assert list(self.status()["state"]) == ["running"], self.describe()
        self.execute("touch", "/dev/shm/finish")
        return self.state("terminated")["exitCode"]


def start(*pods):
    pods[0].cluster.apply(*(pod.manifest for pod in pods))
    return pods
