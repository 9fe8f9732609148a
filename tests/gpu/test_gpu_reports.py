"""explain, set, --report and --profile with PyTorch. The profile's page is left beside GPU_TEST_RESULTS."""
import json
import os
from pathlib import Path

import pytest
from harness import GIB, MIB
from harness.gpu import (ANSWER_SECONDS, NCCL_SETTINGS, QUOTA, WORKLOADS, mib, python_workload, record,
                         same_mib)
from harness.paths import CLI, ROOT

TRAINING = """
import gpuquota
import torch
import torch.distributed as distributed
from transformers import GPT2Config, GPT2LMHeadModel

from protocol import serve


class Training:
    def train(self):
        gpuquota.mark("load")
        torch.cuda.set_device(0)
        distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
        with torch.device("cuda"):
            model = GPT2LMHeadModel(GPT2Config(n_layer=6)).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        for batch in 1, 2, 4, 8, 4, 8:
            gpuquota.mark(f"batch {batch}")
            tokens = torch.randint(50000, (batch, 128), device="cuda")
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            for parameter in model.parameters():
                distributed.all_reduce(parameter.grad)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        return {"reserved": torch.cuda.max_memory_reserved()}


serve(Training())
"""


def search_path():
    folders = [WORKLOADS, ROOT / "python", os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder)}


def ask(machine, *words):
    return json.loads(machine.output([str(CLI), *words, "--json"]))


def end(workload):
    workload.process.stdin.close()
    assert workload.process.wait(ANSWER_SECONDS) == 0


def reported_gpu(path, card):
    [gpu] = [gpu for gpu in json.loads(path.read_text())["gpus"] if gpu["uuid"] == card.uuid]
    return gpu


@pytest.mark.whole_card
def test_the_neighbour_that_filled_the_card_is_named(machine, card):
    quota = machine.quota("--memory", "1T")
    job, neighbour = quota.start(python_workload("filler.py")), machine.start(python_workload("filler.py"))
    neighbour.ask("fill")
    job.ask("fill")
    drivers = card.processes()[neighbour.pid]
    neighbour.finish()
    largest = ask(machine, "explain", quota.name)["neighbours"][0]
    record("neighbour", ours_mib=mib(largest["used_bytes"]), driver_mib=mib(drivers))
    assert largest["pid"] == neighbour.pid and "filler.py" in largest["command"] and not largest["running"]
    assert same_mib(largest["used_bytes"], drivers)


@pytest.mark.lengthy
def test_a_refusal_is_explained_fixed_and_reported(machine, card, tmp_path):
    report = tmp_path / "report.json"
    quota = machine.quota("--memory", f"{QUOTA // MIB}M", f"--report={report}")
    workload = quota.start(python_workload("frameworks.py", "torch", needs=["torch"]))
    workload.ask("init")
    assert ask(machine, "explain", quota.name)["outcome"] == "healthy"

    assert "out of memory" in workload.error_of("take", "torch", 2 * QUOTA)
    held = quota.agreed_count("after the refusal")
    found = ask(machine, "explain", quota.name)
    print(machine.output([str(CLI), "explain", quota.name]))
    assert (found["outcome"], found["cause"]) == ("out_of_memory", "quota_full")
    [holder] = found["holders"]
    record("explain", cause=found["cause"], asked_mib=mib(found["failure"]["asked_bytes"]),
           context_mib=mib(holder["context_bytes"]), data_mib=mib(holder["data_bytes"]), driver_mib=mib(held))
    assert holder["pid"] == workload.pid and same_mib(holder["used_bytes"], held)
    assert holder["data_bytes"] > holder["context_bytes"] > 0

    ask(machine, "set", quota.name, "--memory", f"{2 * QUOTA // MIB}M")
    workload.ask("take", "torch", 2 * GIB)
    memory = workload.ask("memory")
    assert memory["free"] <= memory["total"] == 2 * QUOTA
    assert quota.agreed_count("after set") > QUOTA
    assert ask(machine, "explain", quota.name)["outcome"] == "recovered"

    workload.ask("release")
    quota.agreed_count("after the release")
    ask(machine, "set", quota.name, "--reset-peak")
    workload.ask("take", "torch", GIB)
    phase_peak = quota.agreed_count("in the second phase")
    workload.ask("release")
    end(workload)
    gpu = reported_gpu(report, card)
    record("report", peak_mib=mib(gpu["peak_bytes"]), driver_mib=mib(phase_peak), refusals=gpu["refusals"])
    assert same_mib(gpu["peak_bytes"], phase_peak) and gpu["refusals"] > 0


def test_python_gets_the_exact_peak_of_a_block(machine, card):
    quota = machine.quota("--memory", f"{QUOTA // MIB}M")
    workload = quota.start(python_workload("peaks.py", needs=["torch"]), search_path())
    workload.ask("hold", 2 * GIB)
    run_peak = quota.agreed_count("with 2 GiB")
    workload.ask("hold", GIB)
    held = quota.agreed_count("with 1 GiB")
    workload.ask("hold", 0)
    idle = quota.agreed_count("with nothing")
    found = workload.ask("spikes", GIB)
    record("python", peak_mib=mib(found["outer"]), driver_mib=mib(held), block_us=found["block_us"],
           usage_us=found["usage_us"])
    assert same_mib(found["outer"], held) and same_mib(found["inner"], held - GIB // 2)
    assert same_mib(found["used"], idle) and same_mib(found["run_peak"], run_peak)


@pytest.mark.lengthy
def test_the_profile_of_a_training_run_names_its_libraries(machine, card, tmp_path):
    [python, _] = python_workload("protocol.py", needs=["torch", "transformers"])
    results = os.environ.get("GPU_TEST_RESULTS")
    page = (Path(results).resolve().parent if results else tmp_path) / "gpt2-profile.html"
    report, script = tmp_path / "report.json", tmp_path / "train_gpt2.py"
    script.write_text(TRAINING)
    trace = tmp_path / "trace.json"
    quota = machine.quota("--memory", "6G", f"--profile={page}", f"--profile={trace}", f"--report={report}")
    workload = quota.start([python, str(script)], {**NCCL_SETTINGS, **search_path()})
    reserved = workload.ask("train")["reserved"]
    end(workload)

    gpu, peaks = reported_gpu(report, card), {}
    for event in json.loads(trace.read_text())["traceEvents"]:
        peaks[event["name"]] = max(peaks.get(event["name"], 0), event["args"].get("bytes", 0))
    libraries = {name.split(": ")[1]: size for name, size in peaks.items() if name.startswith("library: ")}
    record("profile", peak_mib=mib(gpu["peak_bytes"]), torch_reserved_mib=mib(reserved),
           gpu_seconds=f"{gpu['gpu_seconds']:.2f}", libraries={k: mib(v) for k, v in libraries.items()})
    assert peaks["total"] == pytest.approx(gpu["peak_bytes"], rel=0.01)
    assert libraries["PyTorch"] == pytest.approx(reserved, rel=0.05)
    assert libraries["CUDA driver"] > 256 * MIB
    for library in "NCCL", "cuBLAS":
        assert any(library in name for name in libraries), libraries
    assert gpu["gpu_seconds"] > 0 and "batch 8" in peaks and "batch 8" in page.read_text()
