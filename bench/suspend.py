#!/usr/bin/env python3
"""Times suspend and resume against the driver's own calls, and lets three model servers take turns on a card.

The cases are swap-1G, swap-16G, swap-60G and servers. It fills the first visible GPU, so nothing else may run
there. Exits with 1 if a goal is missed, with 2 if it cannot measure.
"""
import argparse
import concurrent.futures
import contextlib
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

from reserve import WORKLOADS, ask
from workers import Answer, Worker, WorkerError, built, finish, in_quota, private_quotas, save_json

MIB, GIB = 1 << 20, 1 << 30
SWAPS = {"swap-1G": GIB, "swap-16G": 16 * GIB, "swap-60G": 60 * GIB}
GOAL_SIZE, GOAL_SPEEDUP = 16 * GIB, 2.5
STEP_SECONDS = 180
SERVERS = CLIENTS = 3
# Of a server's quota, this much is left for its context and for cuBLAS.
SERVER_OVERHEAD = 1280 * MIB
# Contexts cost the card a few MiB that no quota counts. With this, two servers do fit.
CARD_SLACK = 64 * MIB
THINK_SECONDS = 0.3
DEADLOCK_SECONDS = 60
AWAKE_PER_SWAP = 3
SAMPLE_SECONDS = 0.05


def gpuquota(*arguments: str) -> str:
    result = subprocess.run([built("gpuquota"), *arguments], capture_output=True, text=True,
                            timeout=STEP_SECONDS)
    if result.returncode:
        raise WorkerError(f"gpuquota {' '.join(arguments)}: {result.stderr.strip()}")
    return result.stdout


def statuses() -> dict[str, Answer]:
    return {quota["name"]: quota for quota in json.loads(gpuquota("status", "--json"))["quotas"]}


def first_card() -> Answer:
    cards: list[Answer] = [card for card in json.loads(gpuquota("devices", "--json"))["devices"]
                           if card["cuda_ordinal"] is not None]
    if not cards:
        raise WorkerError("there is no GPU")
    return min(cards, key=lambda card: int(card["cuda_ordinal"]))


def free_host_bytes() -> int:
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10


@contextlib.contextmanager
def started(prefix: Sequence[str], script: str, *arguments: str) -> Iterator[Worker]:
    worker = Worker([*prefix, sys.executable, str(WORKLOADS / script), *arguments])
    worker.timeout = STEP_SECONDS
    try:
        worker.receive()
        yield worker
    finally:
        finish([worker])


# One swap

def timed(*arguments: str) -> float:
    began = time.monotonic()
    gpuquota(*arguments)
    return time.monotonic() - began


def swap_in_quota(name: str, size: int, rounds: int) -> Answer:
    """The times are those of the whole commands."""
    with started(in_quota("--name", name, "--memory", f"{size + GIB}B"), "keepers.py", "driver") as keeper:
        ask(keeper, "fill", size)
        out, back = zip(*[(timed("suspend", name), timed("resume", name)) for _ in range(rounds)])
        return {"out": statistics.median(out), "back": statistics.median(back), "rounds": [out, back],
                "intact": ask(keeper, "check")["intact"]}


def swap_bare(size: int) -> Answer:
    with started([], "keepers.py", "driver") as keeper:
        ask(keeper, "fill", size)
        return {"out": ask(keeper, "checkpoint")["seconds"], "back": ask(keeper, "restore")["seconds"],
                "intact": ask(keeper, "check")["intact"]}


def measure_swap(name: str, card: Answer, quick: bool, report: Answer) -> list[str]:
    size = SWAPS[name]
    if size + 4 * GIB > min(card["free_bytes"], free_host_bytes()):
        print(f"{name}: left out, as the card or the host has too little free memory")
        return [f"{name} was not measured"] if size == GOAL_SIZE else []
    is_large = size > GOAL_SIZE
    ours = swap_in_quota(name, size, 1 if quick or is_large else 3)
    bare = None if quick and is_large else swap_bare(size)
    report[name] = {"gpuquota": ours, "driver": bare}
    missed = [] if ours["intact"] else [f"{name} lost data"]
    for way, verb in ("out", "suspend"), ("back", "resume"):
        line = f"{name:9} {verb:8}{ours[way]:6.2f} s {size / ours[way] / 1e9:5.1f} GB/s"
        if bare:
            speedup = bare[way] / ours[way]
            line += f"; the driver's own calls {bare[way]:6.2f} s; {speedup:.2f} times as fast"
            if size == GOAL_SIZE:
                line += f" (goal {GOAL_SPEEDUP})"
                missed += [f"{name} {verb}"] if speedup < GOAL_SPEEDUP else []
        print(line, flush=True)
    return missed


# Three servers

class Sample(NamedTuple):
    began: float
    ended: float
    quotas: dict[str, Answer]


class Request(NamedTuple):
    server: str
    began: float
    seconds: float
    outcome: str


class Server:
    def __init__(self, stack: contextlib.ExitStack, number: int, memory: int) -> None:
        began = time.monotonic()
        self.name = f"server{number}"
        prefix = in_quota("--name", self.name, "--memory", f"{memory}B", "--wait", "--idle-suspend", "5m")
        self.worker = stack.enter_context(started(prefix, "model_server.py"))
        self.model = ask(self.worker, "load", memory - SERVER_OVERHEAD, number)
        self.first_request = self.request()
        self.cold_seconds = time.monotonic() - began

    def request(self) -> Request:
        values = random.choices(range(1, 2000), k=self.model["width"])  # half precision holds these exactly
        rotation, began = self.model["rotation"], time.monotonic()
        connection = http.client.HTTPConnection("127.0.0.1", self.model["port"], timeout=DEADLOCK_SECONDS)
        try:
            connection.request("POST", "/", json.dumps(values))
            is_right = json.load(connection.getresponse()) == values[rotation:] + values[:rotation]
            outcome = "right" if is_right else "a wrong answer"
        except (OSError, ValueError, http.client.HTTPException) as error:
            outcome = f"no answer ({error})"
        finally:
            connection.close()
        return Request(self.name, began, time.monotonic() - began, outcome)


def client(servers: Sequence[Server], end: float) -> list[Request]:
    requests = []
    while time.monotonic() < end:
        requests.append(random.choice(servers).request())
        time.sleep(random.expovariate(1 / THINK_SECONDS))
    return requests


def sample() -> Sample:
    began, quotas = time.monotonic(), statuses()
    return Sample(began, time.monotonic(), quotas)


def traffic(servers: Sequence[Server], seconds: float) -> tuple[list[Request], list[Sample]]:
    samples = [sample()]
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, servers, time.monotonic() + seconds) for _ in range(CLIENTS)]
        while concurrent.futures.wait(clients, SAMPLE_SECONDS).not_done:
            samples.append(sample())
    return [request for done in clients for request in done.result()], [*samples, sample()]


def turns(name: str, samples: Sequence[Sample]) -> Iterator[tuple[float, float]]:
    """For each turn on the card that began with a wake: the longest that it can have lasted, given the gaps
    between samples, and the quicker half of the swap before it."""
    woke_at, swap = None, 0.0
    for earlier, later in zip(samples, samples[1:]):
        before, now = earlier.quotas[name], later.quotas[name]
        if now["suspends"] > before["suspends"] and woke_at is not None:
            yield later.ended - now["last_suspend_seconds"] - woke_at, swap
            woke_at = None
        if now["wakes"] > before["wakes"]:
            woke_at, swap = earlier.began, min(now["last_suspend_seconds"], now["last_wake_seconds"])


def found_asleep(request: Request, samples: Sequence[Sample]) -> bool:
    latest = [sample for sample in samples if sample.ended <= request.began][-1]
    return bool(latest.quotas[request.server]["state"] == "suspended")


def wake_with_room(servers: Sequence[Server]) -> list[Request]:
    """Ends all but one suspended server, and asks that one."""
    quotas = statuses()
    sleepers = [server for server in servers if quotas[server.name]["state"] == "suspended"][:1]
    finish([server.worker for server in servers if server not in sleepers])
    time.sleep(1)  # the driver scrubs what they have freed
    return [server.request() for server in sleepers]


def spread(seconds: Sequence[float]) -> str:
    if not seconds:
        return "none"
    return f"median {statistics.median(seconds):.3f} s, longest {max(seconds):.3f} s, of {len(seconds)}"


def measure_servers(card: Answer, wanted: int, quick: bool, report: Answer) -> list[str]:
    with contextlib.ExitStack() as stack:
        filler = stack.enter_context(started([], "filler.py"))
        room = ask(filler, "leave", wanted + CARD_SLACK)["free"]
        memory = min(wanted, room - CARD_SLACK) // 2 // (2 * MIB) * (2 * MIB)
        if memory <= SERVER_OVERHEAD or SERVERS * memory > free_host_bytes():
            raise WorkerError(f"servers of {memory / GIB:.1f} GiB do not suit this machine; change --card")
        print(f"servers: a filler (plain allocations) leaves {room / GIB:.1f} GiB of the card's "
              f"{card['size_bytes'] / GIB:.1f}. {SERVERS} servers reserve {memory / GIB:.1f} GiB each, "
              f"together {SERVERS * memory / room:.2f} times that.", flush=True)
        servers = [Server(stack, number, memory) for number in range(SERVERS)]
        requests, samples = traffic(servers, 15 if quick else 40)
        failed = [request for request in [server.first_request for server in servers] + requests
                  if request.outcome != "right"]
        if failed:
            print(f"  failed: {failed}\n  status: {json.dumps(samples[-1].quotas)}")
            return ["servers: every answer right, no deadlock"]
        with_room = wake_with_room(servers)

    names = [server.name for server in servers]
    wakes = {name: samples[-1].quotas[name]["wakes"] - samples[0].quotas[name]["wakes"] for name in names}
    asked = {name: sum(request.server == name for request in requests) for name in names}
    all_turns = [turn for name in names for turn in turns(name, samples)]
    cold = [server.cold_seconds for server in servers]
    asleep = [request.seconds for request in requests if found_asleep(request, samples)]
    report["servers"] = {"card_bytes": room, "server_bytes": memory, "requests": asked, "wakes": wakes,
                         "turns": all_turns, "cold_seconds": cold, "asleep_seconds": asleep,
                         "with_room_seconds": [request.seconds for request in with_room]}
    print(f"  all requests, from {CLIENTS} clients:  {spread([request.seconds for request in requests])}\n"
          f"  first answer, waiting for a turn: {spread(asleep)}\n"
          f"  first answer, with room to wake:  {spread([request.seconds for request in with_room])}\n"
          f"  first answer, from a cold start:  {min(cold):.3f} s, the quickest of {len(cold)}\n"
          "    (Python, importing PyTorch, a context, and weights made on the GPU; none is read from disk)\n"
          f"  wakes/requests: {', '.join(f'{wakes[name]}/{asked[name]}' for name in names)}\n"
          f"  seconds awake/last swap: {', '.join(f'{awake:.1f}/{swap:.2f}' for awake, swap in all_turns)}")
    goals = {
        "the right answer after a wake with room": [request.outcome for request in with_room] == ["right"],
        "they take turns": any(wakes.values()),
        "no more wakes than requests": all(wakes[name] <= asked[name] for name in names),
        f"awake for {AWAKE_PER_SWAP} times the last swap":
            all(awake + SAMPLE_SECONDS >= AWAKE_PER_SWAP * swap for awake, swap in all_turns),
    }
    return [f"servers: {goal}" for goal, is_met in goals.items() if not is_met]


def card_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+)([MG])", text)):
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 24G or 8192M")
    return int(match[1]) * (GIB if match[2] == "G" else MIB)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="run the cases whose names match")
    parser.add_argument("--quick", action="store_true",
                        help="one round of each swap, 60 GiB without the driver's own calls, and requests "
                             "for 15 s instead of 40")
    parser.add_argument("--card", type=card_size, default="24G", metavar="SIZE",
                        help="how much of the card a filler leaves to the servers (default: 24G)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    options = parser.parse_args()
    try:
        names = [name for name in [*SWAPS, "servers"] if re.search(options.only, name)]
    except re.error as error:
        parser.error(f"--only {options.only}: {error}")
    if not names:
        parser.error(f"--only {options.only} finds no case; --help names them")
    report: dict[str, Any] = {}
    missed = []
    try:
        with private_quotas(), tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            os.environ["GPUQUOTA_NODE_DIR"] = folder
            card = first_card()
            os.environ.update(CUDA_VISIBLE_DEVICES=card["uuid"], OMP_NUM_THREADS="1")
            print(card["name"], flush=True)
            for name in names:
                if name in SWAPS:
                    missed += measure_swap(name, card, options.quick, report)
                else:
                    missed += measure_servers(card, options.card, options.quick, report)
                save_json(options.json, report)
    except (WorkerError, OSError, subprocess.TimeoutExpired) as error:
        print(f"suspend.py: {error}", file=sys.stderr)
        return 2
    print(f"Goals missed: {'; '.join(missed)}." if missed else "Every goal is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
