"""gpuquota top: as JSON, as plain text, and live in tmux."""

import json
import os
import re
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest
from harness import CONTEXT_BYTES, GIB, MIB
from harness.host import SIMULATED, STAGED_CLI
from harness.ledger import ledger_path, set_field
from harness.machine import hold
from harness.monitoring import AWKWARD_NAME, AWKWARD_SHOWN, steady
from harness.paths import CLI
from harness.process import TIMEOUT, poll, wait_until
from harness.terminal import COLOUR, Terminal

HOUR_NS = 3600 * 10**9


@pytest.fixture
def terminal(machine):
    with Terminal([*machine.prefix, "--"]) as terminal:
        yield terminal


def terminal_on(host, user=None):
    return Terminal([*host.prefix(user), "env", "-i", "TERM=screen", *SIMULATED.split()], STAGED_CLI)


def with_arguments(*words):
    """A prefix for a worker, whose command then ends in the words."""
    return ["env", *(f"WORD{i}={word}" for i, word in enumerate(words)), "sh", "-c",
            'exec "$@"' + "".join(f' "$WORD{i}"' for i in range(len(words))), "sh"]


def backdate(name, hours, joined_hours=100):
    """Makes it that long since the quota's first process called CUDA, and since it joined. That process notes
    its calls late, so it must have been left alone (await_quiet)."""
    for field, ago in ("joined_at", joined_hours), ("active_at", hours):
        set_field(ledger_path(name), f"slots[0].{field}", struct.pack("q", time.time_ns() - ago * HOUR_NS))


def await_quiet(pid):
    """Returns once the thread that notes the process's calls has gone round twice more."""
    tasks = list(Path(f"/proc/{pid}/task").iterdir())
    [task] = wait_until(lambda: [task for task in tasks if (task / "comm").read_text() == "gpuquota-swap\n"])

    def sleeps():
        return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", (task / "status").read_text(), re.M)[1])
    enough = sleeps() + 3
    wait_until(lambda: sleeps() >= enough)


def select(terminal, text):
    """Filters by the text, which selects the first row that has it."""
    terminal.press("/", "C-u", text, "Enter")
    terminal.wait_for(f"/ filter: {text} ")
    assert text in terminal.highlighted()


def test_json_tells_metered_from_unmetered(machine):
    inside, outside = hold(machine.job("2G"), 100), hold(machine.worker(), 50)
    top = machine.json("top")
    card = top["gpus"][0]
    assert (card["uuid"], card["used_bytes"]) == (machine.gpu()["uuid"], machine.used())
    [unmetered] = card["unmetered"]
    assert (unmetered["pid"], unmetered["used_bytes"]) == (outside, CONTEXT_BYTES + 50 * MIB)
    assert unmetered["certain"] and "harness.repl" in unmetered["command"]
    [quota] = [quota for quota in top["quotas"] if quota["ledger"] == str(ledger_path())]
    assert quota["owner_uid"] == os.geteuid() and steady(machine.quota()).items() <= steady(quota).items()
    assert [process["pid"] for process in quota["gpus"][0]["processes"]] == [inside]


def test_inside_a_quota_it_shows_the_real_card(machine):
    outside = hold(machine.worker(), 50)
    card = json.loads(machine.cli("run", "--memory", "1G", "--", CLI, "top", "--json").stdout)["gpus"][0]
    assert card["size_bytes"] == machine.gpu()["heap_size"] and card["unmetered"][0]["pid"] == outside


def test_mig_instances_have_their_own_processes(new_machine):
    machine = new_machine("--mig", "0=4G,4G")
    outside = hold(machine.worker(), 2)
    hold(machine.job("1G"), 2)
    found = [(gpu["index"], gpu["mig_instance"], process["pid"])
             for gpu in machine.json("top")["gpus"] for process in gpu["unmetered"]]
    assert found == [(0, 1, outside)]


def test_plain_text_off_a_terminal(machine):
    inner = [CLI, "run", "--name", "inner", "--memory", "1G", "--"]
    inside = hold(machine.job("2G", name=AWKWARD_NAME, inside=inner), 250)
    outside = hold(machine.worker(), 50)
    text = machine.cli("top").stdout
    assert "\x1b" not in text and text.isascii() and text.count(f" {inside} ") == 1
    assert re.search(rf"^  {re.escape(AWKWARD_SHOWN)} .* 768 MiB +2 GiB .*\n"
                     rf"    inner +{inside} .* #{{12}}\.{{4}} +768 MiB +1 GiB .*harness.repl", text, re.M)
    assert re.search(rf"^  {outside} .* 568 MiB unmetered .*harness.repl", text, re.M)


def test_ended_quotas_show_only_on_request(machine):
    job = machine.job("1G", name="finished-job")
    hold(job, 2)
    job.finish()
    assert "finished-job" not in machine.cli("top").stdout
    assert re.search(r"finished-job .*520 MiB .* ended ", machine.cli("top", "--all").stdout)


def test_says_when_the_limits_exceed_the_card(new_machine):
    machine = new_machine("--gpus", "6")
    hold(machine.job("10G", name="one"), 2, gpu=5)
    assert "GPU 5 add up" not in machine.cli("top").stdout
    hold(machine.job("10G", name="two"), 2, gpu=5)
    warning = "the limits on GPU 5 add up to 20 GiB, more than its 15.8 GiB"
    assert warning in machine.cli("top").stdout
    top = machine.json("top")
    assert warning in top["warnings"]
    sums = [(gpu["committed_bytes"], gpu["overcommitted"]) for gpu in top["gpus"][4:]]
    assert sums == [(0, False), (20 * GIB, True)]
    doctor = machine.cli("doctor")
    assert doctor.returncode == 0 and re.search(f"warning +capacity +{warning}", doctor.stdout)


def test_an_interval_keeps_printing(machine):
    done = machine.run("sh", "-c", f"{CLI} top --json --interval 0.1 | grep -m 3 '\"time\"'")
    times = [float(number) for number in re.findall(r"[\d.]+", done.stdout)]
    assert len(times) == 3 and times[2] - times[0] >= 0.2


@pytest.mark.parametrize("words, cause", [
    (["--interval", "0"], "from 0.1"), (["--interval", "nan"], "from 0.1"),
    (["--sort", "size"], "must be memory"), (["q"], "too many")])
def test_bad_arguments(machine, words, cause):
    done = machine.cli("top", *words)
    assert done.returncode == 2 and cause in done.stderr


def test_live_history_sorting_scrolling_and_resizing(machine, terminal):
    growing = machine.job("4G", name="aa-job")
    hold(growing, 2)
    hold(machine.job("4G", name="bb-job"), 1000)
    hold(machine.job("4G", name="cc\x1b]0;x\x07漢字"), 500)
    terminal.start_top()
    screen = terminal.wait_for("bb-job.*cc.*aa-job")
    rows = [line for line in screen.splitlines() if re.match(r"  (aa-job|cc\?\]0;x\?漢字)", line)]
    assert rows[0].index(" 4G ") + 2 == rows[1].index(" 4G "), "wide characters take two cells"
    assert re.search(r"\x1b\[32m■", terminal.do("capture-pane", "-p", "-e"))

    def history_shows_a_rise():
        """The small readings scroll out of sight within seconds, so a slow machine may need another try."""
        terminal.wait_for(r"aa-job[^\n]*▁ ")
        growing("block = cuda.alloc(3500 * MIB)")
        if re.search(r"aa-job[^\n]*▁█+ ", terminal.wait_for(r"aa-job[^\n]*█ .*bb-job")):
            return True
        growing("cuda.free(block)")

    wait_until(history_shows_a_rise)
    terminal.press("r")
    terminal.wait_for("cc.*bb-job.*aa-job")
    terminal.press("s", "s", "s", "s", "r")
    terminal.wait_for("aa-job.*bb-job.*cc.*sort: name")

    terminal.resize(50, 6)
    terminal.wait_for(r"LIMIT REFUSED COM\w*\nGPU 0 [^\n]*\n  aa-job")
    terminal.press("Down", "Down", "Down", "Down")
    terminal.wait_for(r"COM\w*\nGPU 0 [^\n]*\n  bb-job[^\n]*\n  cc.* 2-4 of ")
    terminal.resize(1, 1)
    terminal.resize(300, 60)
    terminal.wait_for("HISTORY.*GPU 0.*aa-job")


def test_idle_time_runs_from_the_last_call_that_is_not_a_query(machine):
    inner = [CLI, "run", "--name", "inner", "--"]
    job = machine.job("2G", inside=inner)
    job("None")
    assert machine.quota()["idle_seconds"] is None, "it has no GPU yet"
    began = time.time()
    pid = hold(job, 2)
    await_quiet(pid)
    assert 0 <= machine.quota()["idle_seconds"] <= time.time() - began
    for name in "q", "inner":
        backdate(name, 3)
    job("cuda.memory_info(); cuda.total_memory()")
    await_quiet(pid)
    quota = machine.quota()
    assert min(quota["idle_seconds"], quota["gpus"][0]["processes"][0]["idle_seconds"]) >= 3 * 3600
    assert re.search(r"^ +inner .* 3h0\dm idle ", machine.cli("top").stdout, re.M)
    began = time.time()
    job("cuda.launch(cuda.function(), 1000)")
    for name in "q", "inner":
        assert 0 <= machine.quota(name)["idle_seconds"] <= time.time() - began
    job.finish()
    assert machine.quota()["idle_seconds"] is None


def test_a_quota_is_as_idle_as_its_least_idle_process(machine):
    sleeper, worker = machine.job("4G"), machine.job("4G")
    await_quiet(hold(sleeper, 2))
    backdate("q", 3)
    hold(worker, 2, gpu=1)
    assert machine.quota()["idle_seconds"] < 3600
    assert re.findall(r"^  q .* (idle|run) ", machine.cli("top").stdout, re.M)[0] == "idle"


def test_idle_time_is_unknown_where_launches_are_not_seen(machine):
    await_quiet(hold(machine.job("2G", name="older"), 2))
    backdate("older", 3, joined_hours=1)  # an older library leaves the time of the slot's previous owner
    machine.job("2G", name="draws")("c = rm.Client(); c.allocate(2 * MIB); c.engine(rm.GRAPHICS)")
    for name in "older", "draws":
        assert machine.quota(name)["idle_seconds"] is None
        assert re.search(rf"^  {name} .* - run ", machine.cli("top").stdout, re.M)


def test_80_by_24_tells_a_sweep_apart(machine, terminal):
    common = ["/home/someone/project/train.py", "--data", "/data/" + "long-path/" * 30, "--epochs", "90"]
    jobs = [machine.worker(CLI, "run", "--memory", "1G", "--reserve", "0=1G", "--",
                           *with_arguments(*common, "--lr", rate, "--out", "/tmp/out")) for rate in "123"]
    pids = [hold(job, 100) for job in jobs]
    refused = machine.job("1G", name="notebook", flags=["--priority", "high"])
    stopped = hold(refused, 400)
    refused("cuda.code_of(cuda.alloc, GIB)")
    await_quiet(stopped)
    backdate("notebook", 50)
    wait_until(machine.job("15G", name="next", flags=["--gpus", "2", "--wait"]).stderr)
    terminal.resize(80, 24)
    terminal.start_top()
    screen = terminal.wait_for("3.9G 15.8G +1.19G held.*next")
    assert re.search("^NAME +USER +USED LIMIT REFUSED GPU% AGE IDLE STATE COMMAND$", screen, re.M)
    assert re.search(r"^GPU 0 ■+□+·+ +3.9G 15.8G +1.19G held", screen, re.M), screen
    for pid, rate in zip(pids, "123"):
        row = rf"^  {pid} +\S+ +618M +1G\* +0 +\d+[sm] +\d+[sm] \w+ +train.py…--lr {rate}…$"
        assert re.search(row, screen, re.M) and screen.count(f" {pid} ") == 1, screen
    assert re.search(r"^  notebook +\S+ +918M +1G +[12] +\d+[sm] +2d idle↑ ", screen, re.M)
    assert re.search(r"^  notebook .* idle  \(high priority\) ", machine.cli("top").stdout, re.M)
    assert re.search(r"^Waiting\n  next +\S+ +15 GiB on each of 2 GPUs +\d+[sm] +- wait ", screen, re.M)
    os.kill(stopped, signal.SIGSTOP)
    terminal.wait_for(r"notebook[^\n]* stop↑ ")
    os.kill(stopped, signal.SIGKILL)


def test_commands_are_cut_to_their_differences(machine, terminal):
    expected = {
        "grid.py --data /data/imagenet --lr 0.1 --seed 1": "--lr 0.1 --seed 1",
        "grid.py --data /data/imagenet --lr 0.1 --seed 2": "--lr 0.1 --seed 2",
        "grid.py --data /data/imagenet --lr 0.2 --seed 1": "--lr 0.2 --seed 1",
        "eval.py /home/someone/runs/first/checkpoints/last.ckpt": "first/",
        "eval.py /home/someone/runs/second/checkpoints/last.ckpt": "second/",
        "fit.py experiment=imagenet_resnet_big_model_variant_a epochs=3": "variant_a",
        "fit.py experiment=imagenet_resnet_big_model_variant_b epochs=3": "variant_b",
        "a_very_long_name_for_a_training_script.py --per_device_batch_size 8": "batch_size 8",
        "a_very_long_name_for_a_training_script.py --per_device_batch_size 16": "batch_size 16",
        "/opt/somewhere/deep/alone.py --port 8000 --workers 4 --verbose": " alone.py --port 8000…",
        "\x1b]0;x\x07%n\u202e\n.py " + "漢" * 3000: "?]0;x?%n????.py",
    }
    jobs = [subprocess.Popen([*machine.prefix, "--", CLI, "run", "--name", f"case-{number:02}", "--",
                              "sh", "-c", "cat", *command.split(" ")], stdin=subprocess.PIPE)
            for number, command in enumerate(expected)]
    try:
        terminal.resize(80, 60)
        terminal.start_top()
        for number, part in enumerate(expected.values()):
            terminal.wait_for(rf"case-{number:02} [^\n]*{re.escape(part)}")
        for columns in 1, 20, 45, 59, 100, 135, 250:
            terminal.resize(columns, 60)
        terminal.wait_for("HISTORY.*case-10")
    finally:
        for job in jobs:
            job.communicate(timeout=TIMEOUT)


def test_selection_filter_help_and_explain(machine, terminal):
    small = machine.job("4G", name="aa-job", inside=with_arguments("--Größe", "7"))
    pid = hold(small, 2)
    hold(machine.job("4G", name="bb-job"), 500)
    terminal.resize(80, 24)
    terminal.start_top("NO_COLOR=1")
    terminal.press("e")
    terminal.wait_for("First select a job")
    terminal.press("Down", "Down", "Down")
    terminal.wait_for(f"aa-job, PID {pid}, .*GPU 0, peak 520 MiB")
    small("cuda.alloc(GIB); cuda.code_of(cuda.alloc, 3 * GIB)")
    terminal.wait_for(r"aa-job[^\n]*\n  bb-job")
    assert terminal.highlighted().startswith("  aa-job"), "the selection follows its job"
    terminal.press("Enter")
    terminal.wait_for("--Größe 7.*Quota aa-job.*Cause: the quota is full.*q back")
    terminal.press("q", "?")
    assert " of " not in terminal.wait_for("^Keys.*COMMAND.*q back").splitlines()[-1], "the help fits"
    terminal.resize(40, 8)
    terminal.wait_for("1-7 of")
    terminal.press("End")
    terminal.wait_for(r"selected\.\n q back")
    terminal.resize(80, 24)
    terminal.press("Escape", "/", "BB-")
    assert "aa-job" not in terminal.wait_for("Filter: BB-_")
    terminal.press("C-u", "qKö", "BSpace")
    terminal.wait_for("Nothing matches.*Filter: qK_")
    terminal.press("C-u", "größe 7", "Enter")
    assert "bb-job" not in terminal.wait_for("GPU 0.*aa-job.*filter: größe 7 ")
    terminal.press("Escape")
    terminal.wait_for("aa-job.*bb-job")


def test_kill_asks_first_and_ends_only_the_selected(machine, terminal):
    target, pair, other = (machine.job("2G", name=name) for name in ("target", "pair", "pair"))
    outsider = machine.worker()
    pids = [hold(job, 2) for job in (target, pair, other, outsider)]
    waiter = machine.job("15G", name="waiter", flags=["--gpus", "2", "--wait"])
    wait_until(waiter.stderr)
    terminal.start_top()
    select(terminal, "target")
    for answer in "n", "Enter", "q", "Escape":
        terminal.press("K")
        terminal.wait_for("Kill the quota target of .*y sends TERM")
        terminal.press(answer)
        terminal.wait_for("q quit")
    assert target("1") == 1
    for text, answer, job, number in [("waiter", "y", waiter, signal.SIGTERM),
                                      ("target", "y", target, signal.SIGTERM),
                                      (str(pids[1]), "9", pair, signal.SIGKILL),
                                      (str(pids[3]), "9", outsider, signal.SIGKILL)]:
        select(terminal, text)
        terminal.press("K")
        terminal.wait_for(f"Kill [^\n]*{text} of")
        terminal.press(answer)
        terminal.wait_for(f"Sent {number.name[3:]} to [^\n]*{text}")
        assert job.process.wait(TIMEOUT) == -number
    assert other("1") == 1


def test_kill_spares_a_later_job_of_the_same_name(machine, terminal):
    first = machine.job("2G", name="reused")
    hold(first, 2)
    terminal.start_top(interval=3600)
    select(terminal, "reused")
    terminal.press("K")
    terminal.wait_for("y sends TERM")
    first.finish()
    second = machine.job("2G", name="reused")
    hold(second, 2)
    terminal.press("y")
    terminal.wait_for("nothing was sent")
    assert second("1") == 1


def test_a_user_sees_but_cannot_kill_a_colleagues_job_of_the_same_name(host):
    jobs = {user: host.worker(STAGED_CLI, "run", "--name", "train", "--memory", "2G", "--", user=user)
            for user in ("alice", "bob")}
    for job in jobs.values():
        hold(job, 2)
    assert poll(lambda: host.json("top", user="bob")["other_quotas"][0]["idle_seconds"] is not None)
    with terminal_on(host, "bob") as terminal:
        terminal.start_top()
        terminal.wait_for(r"train +\d+ alice")
        select(terminal, "alice")
        terminal.press("K")
        terminal.wait_for("Only alice and root can kill the quota train")
        terminal.press("y", "e")
        terminal.wait_for("alice's.*q back")
    with terminal_on(host) as terminal:
        terminal.start_top()
        select(terminal, "alice")
        terminal.press("K")
        terminal.wait_for("Kill the quota train of alice")
        terminal.press("y")
        terminal.wait_for("Sent TERM")
    jobs["alice"].process.wait(TIMEOUT)
    assert jobs["bob"]("1") == 1


def test_the_machines_quota_is_nobodys_job(host):
    host.write("/etc/gpuquota.conf", "memory = 8G\n")
    host.preload()
    hold(host.worker(user="alice"), 2)
    pid = hold(host.worker(user="carol"), 2, gpu=1)
    with terminal_on(host) as terminal:
        terminal.start_top()
        terminal.wait_for(rf"GPU 1 [^\n]*\n  gpuquota-system +■[^\n]*\n    {pid} +carol ")
        select(terminal, "system")
        terminal.press("K")
        terminal.wait_for("every user's jobs.*q quit")


def test_a_users_quota_has_their_name_and_total(host):
    host.write("/etc/gpuquota.conf", "[users]\nmemory = 8G\ntotal_memory = 12G\n")
    host.preload()
    pid = hold(host.worker(user="alice"), 2)
    row = rf"^  alice +{pid} alice .* 8 GiB .*\(12 GiB on all GPUs\) "
    assert re.search(row, host.cli("top").stdout, re.M)
    hold(host.worker(user="alice"), 2)
    assert re.search(r"^  alice .*GPUs\)$", host.cli("top").stdout, re.M)


def test_no_color(machine, terminal):
    hold(machine.job("1G", name="aa-job"), 2)
    terminal.start_top("NO_COLOR=1")
    terminal.wait_for("aa-job")
    assert not COLOUR.search(terminal.do("capture-pane", "-p", "-e"))


def test_once_leaves_the_screen_alone(terminal):
    terminal.press(f"{CLI} top --once", "Enter")
    terminal.wait_for("GPU 1")
    terminal.check_restored()


def test_every_way_out_restores_the_terminal(terminal):
    terminal.press("ulimit -c 0", "Enter")
    for way in "q", "C-c", "C-\\", signal.SIGTERM, signal.SIGHUP, signal.SIGSEGV:
        terminal.start_top()
        if isinstance(way, str):
            terminal.press(way)
        else:
            os.kill(terminal.pid_of_top(), way)
        terminal.check_restored()


def test_ctrl_z_and_back(terminal, tmp_path):
    terminal.start_top()
    stops_again = f"until jobs >{tmp_path}/jobs; grep -q 'tty output' {tmp_path}/jobs; do sleep 0.02; done"
    for number in range(2):
        terminal.press("C-z")
        terminal.check_restored()
        terminal.press(f"bg; {stops_again}; echo stopped {number}", "Enter")
        terminal.wait_for(rf"\nstopped {number}\nready>\s*$")
        terminal.check_restored()
        terminal.press("fg", "Enter")
        terminal.wait_for("q quit")
    terminal.press("q")
    terminal.check_restored()


def test_suspend_and_resume_ask_first_and_leave_the_screen_live(machine, terminal):
    target, other = machine.job(name="target"), machine.job(name="other")
    hold(target, 10240)
    terminal.start_top()

    def confirm(name, question):
        select(terminal, name)
        terminal.press("z")
        terminal.wait_for(f"{question} the quota {name} of .*y {question.lower()}s it")
        terminal.press("y")

    select(terminal, "target")
    terminal.press("z")
    terminal.wait_for("y suspends it")
    terminal.press("9")
    terminal.wait_for("q quit")
    assert not machine.quota("target")["awaits_resume"]
    confirm("target", "Suspend")
    terminal.wait_for(r"target [^\n]* susp .*10.5 GiB on the host.*Suspended target")
    hold(other, 10240)
    confirm("target", "Resume")
    terminal.wait_for(r"target [^\n]* wake .*is waiting for 10.5 GiB on GPU 0")
    confirm("other", "Suspend")
    assert target("cuda.memory_info() and cuda.synchronize()") is None
    wait_until(lambda: machine.quota("other")["state"] == "suspended")
