"""Under a compute share every launch is paced, and nothing breaks. bench/share.py measures how exactly."""
import time

import pytest
from harness.gpu import NCCL_SETTINGS, python_workload, record

# Small, so that a dozen of these tests side by side still have to wait for their share.
SHARE = 5
# Alone and unpaced, a workload is near 100. Two threads' kernels overlap, and so count double.
PERCENT_MAX = 3 * SHARE
KINDS = ["plain", "ex", "cooperative", "graph"]
FORMS = {api: [f"{api}-{kind}" for kind in KINDS] for api in ("runtime", "driver", "per-thread")}
FORMS["several"] = ["default-stream", "streams", "threads", "contexts"]


@pytest.fixture
def quota(machine):
    return machine.quota("--memory", "4G", "--compute", str(SHARE))


def with_times(quota, workload, *words):
    """The answer to a command, with the GPU time and the waiting that the quota counted during it."""
    before = quota.status()
    answer = workload.ask(*words)
    after = quota.status()
    return {**answer, **{key: after[key] - before[key] for key in ("gpu_seconds", "wait_seconds")}}


def assert_paced(quota, workload, forms, label="paced"):
    unpaced = {}
    for form in forms:
        run = with_times(quota, workload, "saturate", form)
        figures = {key: round(value, 4) for key, value in run.items() if key != "pid"}
        record(f"{label}-{form}", share=SHARE, **figures)
        if not (0 < run["percent"] < PERCENT_MAX and run["gpu_seconds"] > 0 and run["wait_seconds"] > 0):
            unpaced[form] = figures
    assert unpaced == {}


@pytest.mark.parametrize("group", FORMS)
def test_every_form_of_launch_is_paced(quota, group):
    workload = quota.start_cuda()
    assert_paced(quota, workload, FORMS[group])
    assert quota.status()["compute_percent"] == SHARE
    assert "gpuquota" in [name for name, _ in workload.threads()]


def test_paced_with_one_connection(quota):
    workload = quota.start_cuda({"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    assert_paced(quota, workload, ["runtime-plain", "streams"], "one-connection")


def test_paced_when_launches_block(quota):
    assert_paced(quota, quota.start_cuda({"CUDA_LAUNCH_BLOCKING": "1"}), ["runtime-plain"], "blocking")


def test_no_share_means_no_thread_and_no_waiting(machine):
    quota = machine.quota()
    workload = quota.start_cuda()
    run = with_times(quota, workload, "saturate", "runtime-plain")
    record("unpaced", percent=round(run["percent"], 1), kernel_seconds=run["kernel_seconds"])
    assert run["kernels"] > 0 and run["wait_seconds"] == 0
    assert "gpuquota" not in [name for name, _ in workload.threads()]


@pytest.mark.parametrize("mode", ["global", "thread-local", "relaxed"])
def test_stream_capture_is_unbroken(quota, mode):
    """The workload itself checks each graph's nodes, and the results against the host's."""
    run = with_times(quota, quota.start_cuda(), "capture", mode)
    record(f"capture-{mode}", graphs=run["graphs"], wait_seconds=round(run["wait_seconds"], 3))
    assert run["wait_seconds"] > 0


@pytest.mark.parametrize("what", ["streams", "contexts"])
def test_destroying_while_paced(quota, what):
    workload = quota.start_cuda()
    workload.ask(f"destroy-{what}")
    assert_paced(quota, workload, ["runtime-plain"], f"after-{what}")
    quota.agreed_count(f"after destroying {what}")


def test_device_reset_while_paced(quota):
    workload = quota.start_cuda()
    workload.ask("reset-device")
    time.sleep(0.3)  # time for a pacing thread to bring the context back, if it were going to
    assert quota.counts() == (0, 0)
    workload.ask("init")
    assert_paced(quota, workload, ["runtime-plain"], "after-reset")


@pytest.mark.lengthy
def test_nccl_and_pytorch_graphs_while_paced(quota):
    workload = quota.start(python_workload("frameworks.py", "nccl", needs=["torch"]), NCCL_SETTINGS)
    workload.ask("init")
    run = with_times(quota, workload, "multiply-and-reduce", 1500)
    record("paced-nccl", gpu_seconds=round(run["gpu_seconds"], 3), wait_seconds=round(run["wait_seconds"], 3))
    assert run["results"] == [1]
    assert run["gpu_seconds"] > 0 and run["wait_seconds"] > 0
