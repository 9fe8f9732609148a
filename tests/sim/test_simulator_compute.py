"""Launches, events and stream capture in the stand-in for libcuda.

Times here are the simulated scheduler's, or lower bounds on the clock, so a busy machine cannot fail them.
"""

import pytest
from harness import MS, cuda
from harness.process import wait_until

AN_HOUR = 3600 * 10**9
SETUP = """
    import threading
    context = cuda.start()
    spin, blocking, apart = cuda.function(), cuda.stream(), cuda.stream(non_blocking=True)
    def on_thread(action):
        results = []
        def run():
            cuda.call("cuCtxSetCurrent", context)
            results.append(action())
        thread = threading.Thread(target=run); thread.start(); thread.join()
        return results[0]
"""


def start(machine):
    worker = machine.worker()
    worker(SETUP)
    return worker


@pytest.fixture
def program(machine):
    return start(machine)


@pytest.mark.parametrize("suffix", ["", "_ptsz"])
@pytest.mark.parametrize("entry", ["cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel"])
def test_a_launch_takes_its_time(machine, program, entry, suffix):
    assert program(f"""
        began = time.monotonic_ns()
        cuda.launch(spin, {20 * MS}, entry="{entry}{suffix}")
        cuda.call("cuStreamSynchronize{suffix}", 0)
        time.monotonic_ns() - began
    """) >= 20 * MS
    assert machine.gpu()["processes"][0]["gpu_time_ns"] == 20 * MS
    program.finish()
    assert [(p["pid"], p["gpu_time_ns"]) for p in machine.gpu()["finished"]] == [
        (program.process.pid, 20 * MS)]


@pytest.mark.parametrize("busy, waiting", [
    ("blocking", [True, True, False, False]), ("apart", [False, False, True, False]),
    ("0", [True, True, False, True]), ("cuda.PER_THREAD_STREAM", [True, False, False, True])])
def test_which_streams_wait_for_which(program, busy, waiting):
    assert program(f"""
        cuda.launch(spin, {AN_HOUR}, {busy})
        streams = 0, blocking, apart, cuda.PER_THREAD_STREAM
        [cuda.status("cuStreamQuery", stream) == cuda.NOT_READY for stream in streams]
    """) == waiting


def test_the_queue_holds_1024_launches(program):
    assert program(f"""
        began = time.monotonic_ns()
        cuda.launch(spin, {100 * MS})
        for _ in range(1024): cuda.launch(spin, {AN_HOUR})
        time.monotonic_ns() - began
    """) >= 100 * MS


# The first kernel keeps the stream busy until all that is measured has been queued. If it was too short
# for that, a longer one is tried.
MEASURE = """
    head_start, is_queued = 10 * MS, False
    while not is_queued:
        head_start *= 2
        cuda.launch(spin, head_start)
        first = cuda.record(); cuda.launch(spin, 20 * MS); last = cuda.record()
        is_queued = cuda.status("cuEventQuery", first) == cuda.NOT_READY
    cuda.elapsed_ms(first, last)
"""


def test_events_include_a_neighbours_slices(machine, program):
    assert program(MEASURE) == pytest.approx(20)
    neighbour = start(machine)
    neighbour(f"cuda.launch(spin, {AN_HOUR})")
    assert program(MEASURE) == pytest.approx(40)
    neighbour.kill()
    assert program(MEASURE) == pytest.approx(20)


def test_a_switch_between_contexts_takes_time(new_machine):
    machine = new_machine("--switch-cost", 500)
    program = start(machine)
    assert program(MEASURE) == pytest.approx(20)
    start(machine)(f"cuda.launch(spin, {AN_HOUR})")
    assert program(MEASURE) == pytest.approx(50)


def test_an_event_on_an_idle_stream_waits_for_its_contexts_slice(machine, program):
    probe = "[cuda.status('cuEventQuery', cuda.record(apart)) for _ in range(50)]"
    assert set(program(probe)) == {0}
    assert set(program(f"cuda.launch(spin, {AN_HOUR}, blocking); {probe}")) == {0}
    neighbour = start(machine)
    wait_until(lambda: neighbour("""
        first, last = cuda.record(apart), cuda.record(apart)
        cuda.status("cuEventQuery", first) == cuda.NOT_READY"""))
    assert neighbour("cuda.elapsed_ms(first, last)") == 0  # both are stamped as the slice begins


def test_a_graph_runs_what_was_captured_across_streams(machine, program):
    program(f"""
        cuda.begin_capture(blocking)
        cuda.launch(spin, {3 * MS}, blocking)
        cuda.call("cuStreamWaitEvent", apart, cuda.record(blocking), 0)
        cuda.launch(spin, {4 * MS}, apart)
        cuda.call("cuStreamWaitEvent", blocking, cuda.record(apart), 0)
        graph = cuda.end_capture(blocking)
    """)
    assert machine.gpu()["gpu_time_ns"] == 0
    program("cuda.call('cuGraphLaunch', graph, 0); cuda.call('cuGraphLaunch_ptsz', graph, 0)")
    program("cuda.synchronize()")
    assert machine.gpu()["gpu_time_ns"] == 14 * MS


QUERY = "cuda.status('cuEventQuery', event)"
RELAXED_QUERY = f"(cuda.exchange_capture_mode(cuda.RELAXED), {QUERY})[1]"


@pytest.mark.parametrize("mode, call, code", [
    (cuda.GLOBAL, QUERY, cuda.CAPTURE_UNSUPPORTED),
    (cuda.GLOBAL, f"on_thread(lambda: {QUERY})", cuda.CAPTURE_UNSUPPORTED),
    (cuda.GLOBAL, RELAXED_QUERY, 0),
    (cuda.GLOBAL, f"on_thread(lambda: {RELAXED_QUERY})", 0),
    (cuda.GLOBAL, "cuda.code_of(cuda.alloc, 1)", cuda.CAPTURE_UNSUPPORTED),
    (cuda.GLOBAL, "cuda.code_of(cuda.record, apart)", 0),
    (cuda.THREAD_LOCAL, QUERY, cuda.CAPTURE_UNSUPPORTED),
    (cuda.THREAD_LOCAL, f"on_thread(lambda: {QUERY})", 0),
    (cuda.RELAXED, QUERY, 0),
    (cuda.RELAXED, "cuda.status('cuStreamQuery', blocking)", cuda.CAPTURE_UNSUPPORTED),
    (cuda.RELAXED, "cuda.status('cuStreamQuery', 0)", cuda.CAPTURE_IMPLICIT),
    (cuda.RELAXED, "cuda.code_of(cuda.record, 0)", cuda.CAPTURE_IMPLICIT),
    (cuda.RELAXED, "cuda.code_of(cuda.synchronize)", cuda.CAPTURE_UNSUPPORTED),
    (cuda.RELAXED, "cuda.status('cuEventQuery', cuda.record(blocking))", cuda.CAPTURED_EVENT)])
def test_what_spoils_a_capture(program, mode, call, code):
    assert program(f"event = cuda.record(apart); cuda.begin_capture(blocking, {mode}); {call}") == code
    assert program("cuda.code_of(cuda.end_capture, blocking)") == (cuda.CAPTURE_INVALIDATED if code else 0)


def test_a_capture_must_be_joined_and_ended_where_it_began(program):
    assert program("""
        cuda.begin_capture(blocking)
        on_thread(lambda: cuda.code_of(cuda.end_capture, blocking))
    """) == cuda.CAPTURE_WRONG_THREAD
    assert program("""
        cuda.begin_capture(blocking)
        cuda.call("cuStreamWaitEvent", apart, cuda.record(blocking), 0)
        cuda.launch(spin, 1, apart)
        cuda.code_of(cuda.end_capture, blocking)
    """) == cuda.CAPTURE_UNJOINED
