"""gpuquota metrics, its server, and the dashboard and alerts that go with it."""

import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import urllib.parse

import pytest
from harness import CONTEXT_BYTES, GIB, MIB
from harness.ledger import ledger_path
from harness.machine import hold
from harness.monitoring import (AWKWARD_NAME, AWKWARD_SHOWN, DASHBOARD, POD_UID, check_with_promtool,
                                dashboard_queries, of_quota, samples, value)
from harness.paths import CLI, ROOT
from harness.process import TIMEOUT, wait_until

ALERTS = ROOT / "deploy/prometheus/alerts.yaml"


@contextlib.contextmanager
def serving(machine, *options, address="127.0.0.1:0"):
    """Gives the port. The server must end cleanly."""
    command = ["sh", "-c", 'echo $$ >&2; exec "$@"', "sh", CLI, "metrics", "--listen", address, *options]
    with subprocess.Popen([*machine.prefix, "--", *command], stderr=subprocess.PIPE, text=True) as server:
        pid = int(server.stderr.readline())
        try:
            line = server.stderr.readline()
            assert line.startswith("gpuquota: serving http://127.0.0.1:"), line
            yield int(re.search(r":(\d+)/metrics", line)[1])
        finally:
            subprocess.run(["kill", f"-{int(signal.SIGTERM)}", str(pid)])
        assert server.wait(TIMEOUT) == 0


def fetch(port, path="/metrics", method="GET"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        connection.request(method, path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode(), answer.headers


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=TIMEOUT)


def answer_to(port, request):
    """What comes before the server closes the connection."""
    received = b""
    with connect(port) as client:
        with contextlib.suppress(ConnectionError):  # it may answer before it has read everything
            client.sendall(request)
        with contextlib.suppress(ConnectionError):
            while data := client.recv(65536):
                received += data
    return received


def test_the_figures_are_the_drivers(machine):
    job = machine.job("2G")
    hold(job, 100)
    job("cuda.free(cuda.alloc(GIB)); cuda.code_of(cuda.alloc, 2 * GIB)")
    hold(machine.worker(), 50)
    report = machine.json("metrics")
    expected = {"memory_limit_bytes": 2 * GIB, "memory_used_bytes": machine.figures()[job("os.getpid()")],
                "memory_peak_bytes": CONTEXT_BYTES + 100 * MIB + GIB, "memory_context_bytes": CONTEXT_BYTES,
                "memory_data_bytes": 100 * MIB, "refusals_total": 2, "processes": 1}
    assert {name: of_quota(report, f"gpuquota_{name}") for name in expected} == expected
    assert value(report, "gpuquota_card_memory_used_bytes", gpu="0") == machine.used()
    assert value(report, "gpuquota_card_memory_unmetered_bytes", gpu="0") == CONTEXT_BYTES + 50 * MIB
    assert samples(report, "gpuquota_memory_excess_bytes", ledger=str(ledger_path())) == []

    text = machine.cli("metrics").stdout
    check_with_promtool(text)
    assert re.search(rf'^gpuquota_memory_limit_bytes{{quota="q",.*{ledger_path()}.*}} {2 * GIB}$', text, re.M)
    machine.kill(job)
    report = machine.json("metrics")
    assert value(report, "gpuquota_active", ledger=str(ledger_path())) == 0
    assert of_quota(report, "gpuquota_memory_used_bytes") == 0
    assert of_quota(report, "gpuquota_refusals_total") == 2


def test_gpu_time_and_waiting(machine):
    job = machine.worker(CLI, "run", "--name", "q", "--compute", "25", "--")
    job("""
        cuda.start(); kernel = cuda.function()
        for _ in range(40):
            cuda.launch(kernel, 5_000_000); cuda.synchronize()""")
    job.finish()
    report, account = machine.json("metrics"), machine.account()
    assert of_quota(report, "gpuquota_compute_limit_ratio") == 0.25
    assert of_quota(report, "gpuquota_gpu_seconds_total") == account["gpu_seconds"] > 0
    assert of_quota(report, "gpuquota_wait_seconds_total") == account["wait_seconds"]


def test_warn_mode_shows_the_excess(machine):
    hold(machine.job("1G", env={"GPUQUOTA_MODE": "warn"}), 1000)
    report = machine.json("metrics")
    assert of_quota(report, "gpuquota_memory_excess_bytes") == CONTEXT_BYTES + 1000 * MIB - GIB
    assert [of_quota(report, f"gpuquota_{name}_total") for name in ("overruns", "refusals")] == [1, 0]


def test_a_name_stays_text(machine):
    hold(machine.job("1G", name=AWKWARD_NAME), 2)
    text = machine.cli("metrics").stdout
    check_with_promtool(text)
    assert r'{quota="a\"b\\c??[31m{x=\"y\"}",' in text
    assert value(machine.json("metrics"), "gpuquota_active", quota=AWKWARD_SHOWN) == 1


def test_pods_and_hamis_names(machine, tmp_path):
    folder = tmp_path / "containers" / f"{POD_UID}_main"
    folder.mkdir(parents=True)
    hold(machine.preloaded(LEDGER=folder / "5d1c.cache", MEMORY="3G"), 10)
    options = ["--dir", folder.parent, "--hami-names"]
    assert value(machine.json("metrics", *options), "gpuquota_active", pod=POD_UID, container="main") == 1
    assert "hami_" not in machine.cli("metrics", "--dir", folder.parent).stdout.replace(str(tmp_path), "")

    (tmp_path / "logs" / f"research_train-0_{POD_UID}").mkdir(parents=True)
    options += ["--pod-logs", tmp_path / "logs"]
    report = machine.json("metrics", *options, env={"NODE_NAME": "node-3"})
    pod = dict(namespace="research", pod="train-0", container="main")
    device = dict(pod, vdevice_index="0", device_uuid=machine.gpu()["uuid"])
    assert value(report, "gpuquota_memory_used_bytes", gpu="0", **pod) == machine.used()
    assert value(report, "hami_vgpu_memory_used_bytes", **device) == machine.used()
    assert value(report, "hami_vgpu_memory_limit_bytes", **device) == 3 * GIB
    assert value(report, "hami_host_gpu_memory_used_bytes", node="node-3", device_index="0") == machine.used()

    # The same container in a second place must not repeat HAMi's series, whose labels name no ledger.
    subprocess.run(["cp", "-r", "--sparse=always", folder.parent, tmp_path / "copy"], check=True)
    check_with_promtool(machine.cli("metrics", *options, "--dir", tmp_path / "copy").stdout)


def test_quotas_are_reported_without_a_driver(machine, tmp_path):
    hold(machine.job("1G"), 2)
    (tmp_path / "libnvidia-ml.so.1").touch()
    done = machine.run("env", f"LD_LIBRARY_PATH={tmp_path}", CLI, "metrics", "--json")
    report = json.loads(done.stdout)
    assert value(report, "gpuquota_driver_up") == 0
    assert value(report, "gpuquota_memory_used_bytes", ledger=str(ledger_path()),
                 uuid=machine.gpu()["uuid"]) == machine.used()


def test_each_scrape_is_fresh(machine):
    job = machine.job("1G")
    hold(job, 2)
    with serving(machine, address="0") as port:
        for size in 520, 620:
            status, text, headers = fetch(port)
            assert status == 200 and headers["Content-Type"].startswith("text/plain; version=0.0.4")
            assert re.search(rf"^gpuquota_memory_used_bytes.*{ledger_path()}.* {size * MIB}$", text, re.M)
            job("cuda.alloc(100 * MIB)")
        assert fetch(port, method="HEAD")[:2] == (200, "")
        assert [fetch(port, "/")[0], fetch(port, method="POST")[0]] == [404, 405]
        taken = machine.cli("metrics", "--listen", port)
        assert taken.returncode == 1 and "Address already in use" in taken.stderr


def test_bad_requests_are_refused(machine):
    with serving(machine) as port:
        for request in [b"GET /metrics HTTP/9.9\r\n\r\n",
                        b"GET /metrics HTTP/1.1\r\nno colon\r\n\r\n",
                        b"GET /" + b"a" * 100_000 + b" HTTP/1.1\r\n\r\n",
                        b"GET /metrics HTTP/1.1\r\nHost: x\r\n" + b"X: y\r\n" * 20_000 + b"\r\n",
                        b"POST /metrics HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\nx"]:
            assert re.match(rb"HTTP/1\.[01] [45]\d\d ", answer_to(port, request)), request[:40]
        # What is not HTTP at all needs no answer, but the connection must end.
        assert answer_to(port, b"\x00\xff nonsense\r\n\r\n")[:12] in (b"", b"HTTP/1.1 400")
        assert fetch(port)[0] == 200


def test_slow_clients_are_cut_off_and_hold_nobody_up(machine):
    with serving(machine) as port, contextlib.ExitStack() as stack:
        idlers = [stack.enter_context(connect(port)) for _ in range(200)]
        assert fetch(port)[0] == 200
        dripping = stack.enter_context(connect(port))
        dripping.sendall(b"GET /metrics HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):
            wait_until(lambda: dripping.sendall(b"y"), "the server to hang up")  # a byte buys no more time
        assert [idler.recv(1) for idler in idlers] == [b""] * len(idlers)


@pytest.mark.parametrize("address, cause", [
    ("127.0.0.1", "must end in a port"), (":70000", "must end in a port"), ("", "needs a value"),
    ("::1:0", "must start with an IP"), ("127.0.0.1.1:0", "must start with an IP")])
def test_a_bad_address(machine, address, cause):
    done = machine.cli("metrics", f"--listen={address}")
    assert done.returncode == 2 and cause in done.stderr


def test_without_the_http_library(machine, tmp_path):
    (tmp_path / "libmicrohttpd.so.12").touch()
    done = machine.run("env", f"LD_LIBRARY_PATH={tmp_path}", CLI, "metrics", "--listen", "0")
    assert done.returncode == 1 and "install the package libmicrohttpd12" in done.stderr


def test_prometheus_scrapes_it_and_runs_the_dashboards_queries(machine, tmp_path):
    hold(machine.job("1G", name=AWKWARD_NAME), 2)
    log = tmp_path / "prometheus.log"

    def query(expression):
        status, text, _ = fetch(web_port, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        assert status == 200, text
        return json.loads(text)["data"]["result"]

    def find_web_port():
        assert prometheus.poll() is None, log.read_text()
        return re.findall(r'"Listening on" .*address=127.0.0.1:(\d+)', log.read_text())

    with serving(machine) as port, open(log, "w") as stderr:
        job = {"job_name": "gpuquota", "scrape_interval": "1s",
               "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        config = {"scrape_configs": [job], "rule_files": [str(ALERTS)]}
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        with subprocess.Popen(["prometheus", f"--config.file={tmp_path}/config.yaml",
                               f"--storage.tsdb.path={tmp_path}/data",
                               "--web.listen-address=127.0.0.1:0"], stderr=stderr) as prometheus:
            try:
                web_port = int(wait_until(find_web_port)[0])
                wait_until(lambda: fetch(web_port, "/-/ready")[0] == 200 and query("up == 1"))
                rows = query('gpuquota_memory_used_bytes{gpu="0"}')
                used = {row["metric"]["quota"]: int(row["value"][1]) for row in rows}
                assert used[AWKWARD_SHOWN] == machine.used()
                assert sum(bool(query(expression)) for _, expression in dashboard_queries()) >= 10
            finally:
                prometheus.kill()


def test_the_alert_rules_pass_their_tests():
    for command in ["check", "rules", ALERTS], ["test", "rules", ALERTS.with_name("alerts_test.yaml")]:
        done = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_dashboard_alerts_and_manual_name_real_metrics(machine):
    def named_in(path):
        return set(re.findall(r"\b(?:gpuquota|hami)_[a-z_]+", path.read_text()))

    real = {family["name"] for family in machine.json("metrics", "--hami-names")["metrics"]}
    assert named_in(DASHBOARD) | named_in(ALERTS) <= real
    assert named_in(ROOT / "docs/monitoring.md") == real


def test_a_suspended_quota_shows_its_bytes_on_the_host_and_its_swaps(machine):
    hold(machine.job("4G"), 1024)
    names = "suspended", "waking", "suspends_total", "wakes_total"

    def figures():
        report = machine.json("metrics")
        return [*(value(report, f"gpuquota_{name}", quota="q") for name in names),
                of_quota(report, "gpuquota_memory_suspended_bytes"),
                value(report, "gpuquota_card_memory_committed_bytes", gpu="0")]

    assert figures() == [0, 0, 0, 0, 0, 4 * GIB]
    assert machine.cli("suspend", "q").returncode == 0
    wait_until(lambda: figures() == [1, 0, 1, 0, GIB + CONTEXT_BYTES, 0])
    assert machine.cli("resume", "q").returncode == 0
    wait_until(lambda: figures() == [0, 0, 1, 1, 0, 4 * GIB])
    report = machine.json("metrics")
    assert all(value(report, f"gpuquota_{name}", quota="q") > 0
               for name in ("suspend_seconds_total", "wake_seconds_total", "idle_seconds"))
