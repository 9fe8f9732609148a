"""The chart and the manual's recipes, on a real one-node cluster with the simulator as its GPU."""

import json
import re
import uuid

import pytest
from harness import CARD_MIB, CONTEXT_MIB, GIB, MIB, images
from harness.cluster import FIRST_ID, NODE, STATE, TOOLS, Cluster
from harness.deploy import BLOCK_MIB, filled
from harness.images import CHART, RECIPES, RELEASE
from harness.paths import CLI, ROOT
from harness.pod import HOLD, Pod, start
from harness.process import output, run

VERSION = output(run(CLI, "--version")).split()[1]
GPUQUOTA = "/.gpuquota/bin/gpuquota"
VALUES = {
    "image": {"repository": "localhost/gpuquota"},
    "namespaces": {
        "capped": {"default": {"memory": "1G"}, "max": {"memory": "4G", "compute": 50, "priority": "normal"}},
        "*": {"max": {"memory": "14G"}}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "alerts": {"enabled": True},
    "dashboard": {"enabled": True},
}
RESTRICTED = {"runAsNonRoot": True, "runAsUser": 1000, "readOnlyRootFilesystem": True,
              "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]},
              "seccompProfile": {"type": "RuntimeDefault"}}
PLUGINS = ["--namespace=gpuquota", "--selector=app.kubernetes.io/component=plugin"]
DRY_RUN = ["create", "--dry-run=server", "--output=json", "--filename=-"]
ALL = 1 << 20


def build_images(host):
    images.unpack_release(host)
    root = images.make_root(host, "job")
    archives = [images.build_from_root(host, "pause:1", root)]
    (root / "etc/ld.so.preload").write_text("/sim/libgpusim.so\n")
    archives.append(images.build_from_root(host, "job:1", root))

    # The recipe's two stages that install packages are replaced, since the host has no network.
    [http] = re.findall(r"libmicrohttpd\.so\.12 .*=> (\S+)", host.check("ldconfig -p"))
    images.build_from_root(host, "runtime:1", images.make_root(host, "runtime", http))
    product = [f"--file={RECIPES}/gpuquota.Dockerfile", f"--build-context=plugin={TOOLS}/plugin",
               "--build-context=runtime=container-image://localhost/runtime:1", RELEASE]
    archives.append(images.build(host, f"gpuquota:{VERSION}", *product))

    # Stands in for a scheduler's image, with a library of its own.
    root = images.make_root(host, "scheduler", "/bin/cp", "/bin/dash")  # busybox's shell has its own cp
    (root / "k8s-vgpu/lib/nvidia").mkdir(parents=True)
    (root / "k8s-vgpu/lib/nvidia/libvgpu.so").write_bytes(host.path("/stage/libgpuquota.so").read_bytes())
    images.build_from_root(host, "scheduler:1", root)
    swapped = [f"--file={RECIPES}/volcano.Dockerfile", "--build-arg=BASE=localhost/scheduler:1", RELEASE]
    archives.append(images.build(host, "scheduler:rollback", "--target=rollback", *swapped))
    for name, flags, default in [("scheduler:warn", swapped, "mode=warn"),
                                 ("gpuquota:next", product, "timing=on")]:
        output(host.run(CLI, "bake", f"{RELEASE}/lib/gpuquota/libgpuquota.so", default))
        archives.append(images.build(host, name, *flags))
    return archives


def operator_resource(kind):
    """The Prometheus Operator does not run here, so its kinds are only stored."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                     "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}]}}


def namespace(name, level):
    return {"apiVersion": "v1", "kind": "Namespace",
            "metadata": {"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}}}


def helm(cluster, *words):
    return cluster.on_node("helm", *words, "--namespace=gpuquota", f"--values={STATE}/values.json")


def upgrade(cluster, *flags):
    """Returns when the only plugin is the one that the chart now asks for, and it is connected."""
    output(helm(cluster, "upgrade", "--install", "gpuquota", CHART, *flags))
    cluster.kubectl("-n", "gpuquota", "rollout", "status", "daemonset/gpuquota-plugin")
    wanted = cluster.get("-n", "gpuquota", "daemonset/gpuquota-plugin")["status"]["desiredNumberScheduled"]
    cluster.wait(lambda: len(cluster.get(*PLUGINS, "pods")["items"]) == wanted, "the old plugin to end")
    cluster.wait(lambda: not wanted or "connected to" in cluster.kubectl("logs", *PLUGINS), "the plugin")


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.boot(build_images(cluster))
        cluster.apply(namespace("gpuquota", "privileged"), namespace("team", "restricted"),
                      namespace("capped", "baseline"),
                      *map(operator_resource, ["ServiceMonitor", "PrometheusRule"]))
        cluster.kubectl("wait", "--for=condition=established", "--timeout=2m", "crd", "--all")
        cluster.kubectl("patch", "node", NODE, "--subresource=status",
                        "--patch", json.dumps({"status": {"capacity": {"nvidia.com/gpu": 8}}}))
        cluster.write(f"{STATE}/values.json", json.dumps(VALUES))
        upgrade(cluster)
        probe = json.dumps(Pod(cluster, "probe", annotations={"memory": "1G"}).manifest)
        cluster.wait(lambda: "gpuquota-guard" in cluster.kubectl(*DRY_RUN, input=probe), "the guard")
        yield cluster


@pytest.fixture
def cluster(booted):
    yield booted
    booted.kubectl("delete", "pods", "--all-namespaces", "--selector=test=pod", "--wait=false")
    booted.wait(lambda: not json.loads(booted.check("/stage/gpuquota-sim --dir /stage/machine --state"))
                ["gpus"][0]["used"], "the GPU to be empty")


def exporter_address(cluster, *selector):
    def find():
        pods = cluster.get("--namespace=gpuquota", "pods", *selector)["items"]
        return [pod["status"]["podIP"] for pod in pods if "deletionTimestamp" not in pod["metadata"]
                and any(status["ready"] for status in pod["status"].get("containerStatuses", []))]
    return cluster.wait(find, "the exporter")[0] + ":9395"


def fetch(cluster, url):
    return cluster.on_node("busybox", "wget", "-q", "-O", "-", f"http://{url}").stdout


def metrics(cluster, selector="app.kubernetes.io/component=exporter"):
    return fetch(cluster, exporter_address(cluster, f"--selector={selector}") + "/metrics")


def figure(text, name, pod):
    """Of the quota, or of its first GPU."""
    labels = rf'.*\bpod="{pod}",container="main"(?:,gpu="0".*)?'
    [value] = re.findall(rf"^{name}{{{labels}}} (\S+)$", text, re.MULTILINE)
    return float(value)


def test_the_cluster_cannot_change_the_machine(cluster):
    assert output(cluster.on_node("cat", "/proc/self/uid_map")).split()[:2] == ["0", str(FIRST_ID)]
    find = ["find", "/sys/fs/cgroup", "/proc/sys/vm", "/proc/sys/kernel/panic", "-writable",
            "!", "-type", "l", "!", "-name", "cgroup.event_control"]  # anyone may subscribe to events
    assert cluster.run(*find).stdout and not cluster.on_node(*find).stdout
    assert not output(cluster.on_node("ip", "route", "show", "default"))


def test_two_pods_on_one_card_are_each_held_to_their_limit(cluster):
    root, user, plain = start(
        Pod(cluster, "root", HOLD.format(ALL), {"memory": "2G"}),
        Pod(cluster, "user", HOLD.format(1024), {"memory": "3Gi"}, "team", securityContext=RESTRICTED),
        Pod(cluster, "plain", HOLD.format(64)))
    assert root.log() == filled(2048)
    assert user.log() == "total 3072 taken 1024\n"
    assert plain.log() == f"total {CARD_MIB} taken 64\n"
    assert "gpuquota" not in json.dumps(plain.read()["spec"])
    assert output(user.execute("fill-gpu")) == filled(3072, CONTEXT_MIB + 1024)
    assert "out of memory" in root.execute("fill-gpu").stderr
    on_node = f"/run/gpuquota/containers/{root.read()['metadata']['uid']}_main"
    for result in root.execute(GPUQUOTA, "explain"), cluster.run(CLI, "explain", on_node):
        assert "gpuquota.local/memory" in output(result)


def test_a_copy_of_a_guarded_pod_is_admitted(cluster):
    def admit(pod):
        return json.loads(cluster.kubectl(*DRY_RUN, input=json.dumps(pod)))

    guarded = admit(Pod(cluster, "copy", annotations={"memory": "1G"}).manifest)
    assert admit(guarded)["spec"] == guarded["spec"]


def test_a_namespace_has_a_default_and_a_maximum_that_a_pod_cannot_soften(cluster):
    variables = {"GPUQUOTA_MEMORY": "8G", "GPUQUOTA_MODE": "warn", "GPUQUOTA_PRIORITY": "high"}
    silent, asking = start(
        Pod(cluster, "silent", HOLD.format(64), namespace="capped"),
        Pod(cluster, "asking", HOLD.format(ALL), {"memory": "4G"}, "capped",
            env=[{"name": name, "value": value} for name, value in variables.items()]))
    assert silent.log() == "total 1024 taken 64\n"
    assert asking.log() == filled(4096)
    assert "from its pod's annotations" in silent.execute(GPUQUOTA, "set", "--memory=8G").stderr
    assert figure(metrics(cluster), "gpuquota_compute_limit_ratio", "silent") == 0.5
    seen = json.loads(output(silent.execute(GPUQUOTA, "top", "--json")))
    assert [quota["priority"] for quota in seen["other_quotas"]] == ["normal"]


def test_a_bad_annotation_stops_the_container_and_describe_says_why(cluster):
    cases = [("default", {"memory": "4"}, 'gpuquota.local/memory "4": it has no unit'),
             ("default", {"memory": "1G", "idle-suspend": "0"}, "to turn it off, write none"),
             ("default", {"memory": "15G"}, "above the namespace's maximum of 14G"),
             ("capped", {"priority": "high"}, "above the namespace's maximum of normal")]
    pods = start(*(Pod(cluster, f"bad-{number}", "fill-gpu", annotations, namespace)
                   for number, (namespace, annotations, _) in enumerate(cases)))
    for pod, (_, _, cause) in zip(pods, cases):
        pod.wait(lambda: cause in pod.describe(), "the message")
        assert list(pod.status()["state"]) == ["waiting"]


def test_pods_see_each_others_reservations_and_priorities(cluster):
    server = Pod(cluster, "server", HOLD.format(64), {"reserve": "12G", "priority": "high"}, "team",
                 securityContext=RESTRICTED).create()
    assert server.log() == "total 12288 taken 64\n"
    trainer = Pod(cluster, "trainer", HOLD.format(ALL), {"memory": "8G", "priority": "low"}).create()
    total, taken = map(int, re.findall(r"\d+", trainer.log()))
    assert total == 8192 and 0 <= CARD_MIB - 12288 - CONTEXT_MIB - taken <= 2 * BLOCK_MIB
    assert output(server.execute("fill-gpu")) == filled(12288, CONTEXT_MIB + 64)
    seen = json.loads(output(trainer.execute(GPUQUOTA, "top", "--json")))
    assert [quota["priority"] for quota in seen["quotas"]] == ["low"]
    assert [(quota["priority"], quota["gpus"][0]["reserved_bytes"]) for quota in seen["other_quotas"]] == [
        ("high", 12 * GIB)]
    text = metrics(cluster)
    assert [figure(text, "gpuquota_priority", name) for name in ("server", "trainer")] == [1, -1]
    assert re.search(rf'^gpuquota_card_memory_reserved_bytes{{gpu="0".*}} {12 * GIB}$', text, re.MULTILINE)


def test_two_pods_that_do_not_both_fit_take_turns_and_keep_their_data(cluster):
    def quota(pod):
        [own] = json.loads(output(pod.execute(GPUQUOTA, "status", "--json")))["quotas"]
        return own

    def check_data(pod):
        output(pod.execute("touch", "/dev/shm/check"))
        is_done = ["sh", "-c", "[ -e /dev/shm/check ] || echo done"]
        pod.wait(lambda: output(pod.execute(*is_done)), "the check")

    script = HOLD.format(10240) + " /dev/shm/check"
    first = Pod(cluster, "first", script, {"memory": "12G", "idle-suspend": "1s"}).create()
    assert first.log() == "total 12288 taken 10240\n"
    first.wait(lambda: quota(first)["state"] == "suspended", "the suspension")
    # Only the other pod's wait can suspend this one.
    second = Pod(cluster, "second", script, {"memory": "12G", "idle-suspend": "1d"}, "team",
                 securityContext=RESTRICTED).create()
    assert second.log() == "total 12288 taken 10240\n"
    for pod in first, second, first, second:
        check_data(pod)
    assert [quota(pod)["wakes"] for pod in (first, second)] == [2, 2]
    text = metrics(cluster)
    assert [figure(text, "gpuquota_suspended", name) for name in ("first", "second")] == [1, 0]
    assert figure(text, "gpuquota_memory_suspended_bytes", "first") >= 10 * GIB
    assert [first.finish(), second.finish()] == [0, 0]


def test_a_restarted_container_keeps_its_limit_and_a_deleted_pod_leaves_nothing(cluster):
    pod = Pod(cluster, "restarting", HOLD.format(ALL) + "; rm /dev/shm/finish", {"reserve": "2G"},
              spec={"restartPolicy": "Always"}).create()
    assert pod.log() == filled(2048)
    pod.execute("touch", "/dev/shm/finish")
    pod.wait(lambda: pod.status().get("restartCount") and pod.status()["ready"], "the restart")
    assert pod.log() == filled(2048)
    uid = pod.read()["metadata"]["uid"]
    records, quotas = cluster.path("/run/gpuquota/node"), cluster.path("/run/gpuquota/containers")
    assert list(records.iterdir()) and [path.name for path in quotas.glob(f"{uid}*")] == [f"{uid}_main"]
    cluster.kubectl("delete", "pod", pod.name)
    cluster.wait(lambda: not [*records.iterdir(), *quotas.glob(f"{uid}*")], "the pod's files to go",
                 lambda: cluster.check("find /run/gpuquota"))


def test_prometheus_scrapes_the_pods_names_and_alerts_with_them(cluster):
    pod = Pod(cluster, "greedy", HOLD.format(ALL), {"memory": "1G"}, "team", securityContext=RESTRICTED)
    assert pod.create().log() == filled(1024)
    rules, monitor, dashboard = cluster.get(
        "--namespace=gpuquota", "prometheusrule/gpuquota-alerts", "servicemonitor/gpuquota-exporter",
        "configmap/gpuquota-dashboard")["items"]
    assert dashboard["data"]["gpuquota.json"] == (ROOT / "deploy/grafana/dashboard.json").read_text()
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert "GpuUnmeteredProcess" not in json.dumps(rules["spec"])
    selector = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
    [service] = cluster.get("--namespace=gpuquota", "services", f"--selector={selector}")["items"]
    selector = ",".join(map("=".join, service["spec"]["selector"].items()))
    cluster.write(f"{STATE}/rules.json", json.dumps(rules["spec"]))
    cluster.write(f"{STATE}/prometheus.json", json.dumps({
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"}, "rule_files": ["rules.json"],
        "scrape_configs": [{"job_name": "gpuquota", "static_configs": [
            {"targets": [exporter_address(cluster, f"--selector={selector}")]}]}]}))
    cluster.serve("prometheus", f"--config.file={STATE}/prometheus.json", f"--storage.tsdb.path={STATE}/tsdb",
                  "--web.listen-address=127.0.0.1:9090")
    summary = "(pod team/greedy, container main) was refused GPU memory"
    cluster.wait(lambda: summary in fetch(cluster, "127.0.0.1:9090/api/v1/alerts"), "the alert")

    def query(text):
        return [int(sample["value"][1]) for sample in json.loads(output(cluster.on_node(
            "promtool", "query", "instant", "--format=json", "http://127.0.0.1:9090", text)))]

    labels = '{namespace="team",pod="greedy",container="main",gpu="0"}'
    assert query(f"gpuquota_memory_limit_bytes{labels}") == [GIB]
    used_mib = CONTEXT_MIB + int(pod.log().split()[-1])
    assert query(f"gpuquota_memory_used_bytes{labels}") == [used_mib * MIB]
    assert query(f'gpuquota_build_info{{version="{VERSION}"}}') == [1]
    assert query('{__name__=~"hami_.*"}') == []


def test_an_upgrade_leaves_a_job_running(cluster):
    job = Pod(cluster, "long", HOLD.format(512), {"memory": "2G"}).create()
    assert job.log() == "total 2048 taken 512\n"
    upgrade(cluster, "--set=image.tag=next")
    later = Pod(cluster, "later", annotations={"memory": "1G"}).create()
    for pod, defaults in (job, []), (later, ["timing=on"]):
        library = json.loads(output(pod.execute(GPUQUOTA, "bake", "--json", "/.gpuquota/lib/libgpuquota.so")))
        assert (library["version"], library["defaults"]) == (VERSION, defaults)
    assert output(job.execute("fill-gpu")) == filled(2048, CONTEXT_MIB + 512)
    assert job.finish() == 0


def test_without_the_plugin_only_the_pods_that_need_it_fail(cluster):
    running = Pod(cluster, "running", HOLD.format(64), {"memory": "1G"}).create()
    assert running.log() == "total 1024 taken 64\n"
    upgrade(cluster, "--set=nodeSelector.elsewhere=yes")
    try:
        annotated, with_gpu, with_init, without_gpu, plain = start(
            Pod(cluster, "annotated", "fill-gpu", {"memory": "1G"}, spec={"restartPolicy": "OnFailure"}),
            Pod(cluster, "with-gpu", "fill-gpu", namespace="capped",
                resources={"limits": {"nvidia.com/gpu": 1}}),
            Pod(cluster, "with-init", "true", {"memory": "1G"}, spec={"initContainers": [
                {"name": "init", "image": "localhost/job:1", "command": ["fill-gpu"]}]}),
            Pod(cluster, "without-gpu", "true", namespace="capped"),
            Pod(cluster, "unrelated", "fill-gpu 64"))
        for pod in annotated, with_gpu, with_init:
            pod.wait(lambda: re.search("Failed.*needs-the-gpuquota-plugin", pod.describe()), "the message")
        assert without_gpu.state("terminated")["exitCode"] == 0
        assert plain.log() == f"total {CARD_MIB} taken 64\n"
        assert running.finish() == 0
    finally:
        upgrade(cluster)
    assert annotated.log() == filled(1024)


@pytest.mark.parametrize("flag, cause", [("--set=namespaces.team.maximum.memory=1G", "maximum"),
                                         ("--set=namespaces.team.max.mode=warn", "mode"),
                                         ("--set=image.repository=", "set image.repository")])
def test_helm_refuses_bad_values(cluster, flag, cause):
    result = helm(cluster, "template", CHART, flag)
    assert result.returncode and cause in result.stderr


def scheduled_pod(cluster, name, mib):
    """What a scheduler gives a pod with 1 GiB: the library, a folder for the cache file, and variables."""
    folder = f"/usr/local/vgpu/claims/{uuid.uuid4()}"
    mounts = {"/usr/local/vgpu/libvgpu.so": "File", folder: "DirectoryOrCreate"}
    variables = {"LD_PRELOAD": "/usr/local/vgpu/libvgpu.so", "CUDA_DEVICE_MEMORY_LIMIT_0": "1024m",
                 "CUDA_DEVICE_MEMORY_SHARED_CACHE": f"{folder}/a.cache"}
    return Pod(cluster, name, HOLD.format(mib),
               spec={"volumes": [{"name": kind.lower(), "hostPath": {"path": path, "type": kind}}
                                 for path, kind in mounts.items()]},
               volumeMounts=[{"name": kind.lower(), "mountPath": path} for path, kind in mounts.items()],
               env=[{"name": name, "value": value} for name, value in variables.items()]).create()


def test_the_manuals_canary_recipe_ends_no_job(cluster):
    """The DaemonSet stands in for a scheduler's, and copies the library as Volcano's does."""
    labels = {"name": "device-plugin"}
    cluster.apply({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "device-plugin"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": {
            "terminationGracePeriodSeconds": 1,
            "volumes": [{"name": "lib", "hostPath": {"path": "/usr/local/vgpu"}}],
            "containers": [{
                "name": "plugin", "image": "localhost/scheduler:rollback",
                "volumeMounts": [{"name": "lib", "mountPath": "/usr/local/vgpu"}],
                "lifecycle": {"postStart": {"exec": {
                    "command": ["dash", "-c", "cp -f /k8s-vgpu/lib/nvidia/* /usr/local/vgpu/"]}}}}]}}}})
    [recipe] = re.findall(r"\nnamespace=.*\n((?:.+\n)+?)```", (ROOT / "docs/containers.md").read_text())

    def wait_for(tag):
        fields = "{.items[*].spec.containers[0].image} {.items[*].status.containerStatuses[0].ready}"
        command = ["get", "pods", "--selector=name=device-plugin", f"--output=jsonpath={fields}"]
        cluster.wait(lambda: cluster.kubectl(*command) == f"localhost/scheduler:{tag} true", tag)

    def swap(tag):
        output(cluster.on_node("sh", "-ec", recipe.replace("$image-warn", "$image"), env={
            "namespace": "default", "daemonset": "device-plugin", "container": "plugin", "canaries": NODE,
            "image": f"localhost/scheduler:{tag}"}))
        wait_for(tag)

    wait_for("rollback")
    before = scheduled_pod(cluster, "before", 1024)
    assert before.log() == filled(1024)
    swap("warn")
    warned = scheduled_pod(cluster, "warned", 1024)
    assert warned.log() == "total 1024 taken 1024\n"
    swap("rollback")
    assert scheduled_pod(cluster, "after", 1024).log() == filled(1024)
    # The folders are those of HAMi's DRA driver, whose names say nothing of the pod.
    text = metrics(cluster)
    assert [figure(text, "gpuquota_warn_mode", name) for name in ("before", "warned", "after")] == [0, 1, 0]
    assert [before.finish(), warned.finish()] == [0, 0]


def test_the_exporters_plain_manifest_runs(cluster):
    manifest = (ROOT / "deploy/kubernetes/exporter.yaml").read_text()
    cluster.kubectl("apply", "--validate=strict", "-f", "-",
                    input=re.sub("image: .*", f"image: localhost/gpuquota:{VERSION}", manifest)
                    .replace("gpuquota-exporter", "plain-exporter"))
    cluster.kubectl("label", "node", NODE, "gpu=on")
    assert "gpuquota_driver_up 1" in metrics(cluster, "app.kubernetes.io/name=plain-exporter")
