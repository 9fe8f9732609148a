"""Shared memory is charged once per quota, for as long as a process of the quota keeps it alive."""
import os
import socket
import time

import pytest
from harness import GIB, MIB
from harness.gpu import cuda_workload, mib, python_workload, record, same_mib, settled

BLOCK = 512 * MIB
SLACK = 8 * MIB  # libcuda may take a few pages of its own on first use of a feature
KINDS = ["ipc", "vmm"]


class Pair:
    """An exporter and an importer with a socket between them. The importer is always in the quota."""

    def __init__(self, machine, quota, exporter_inside=True):
        self.quota = quota
        self.charges = []
        one, other = socket.socketpair()
        with one, other:
            self.exporter_end, self.importer_end = one.fileno(), other.fileno()
            home = quota if exporter_inside else machine
            self.exporter = home.start(cuda_workload(), descriptors=[self.exporter_end])
            self.importer = quota.start(cuda_workload(), descriptors=[self.importer_end])
        self.both(["init"], ["init"])
        quota.agreed_count("before sharing")
        self.contexts = quota.oracle.by_process()

    def both(self, for_exporter, for_importer):
        self.exporter.send(*for_exporter)
        self.importer.send(*for_importer)
        errors = [workload.receive(may_fail=True).get("error") for workload in (self.exporter, self.importer)]
        assert errors == [None, None]

    def export(self, kind, size=BLOCK):
        self.exporter.ask("export", kind, size, self.exporter_end)

    def receive(self):
        self.importer.ask("receive", self.importer_end)

    def share(self, kind, size=BLOCK):
        self.export(kind, size)
        self.receive()
        self.importer.ask("import")

    def kill_exporter(self):
        self.exporter.kill()
        self.contexts.pop(self.exporter.pid, None)

    def expect(self, size, when):
        """The quota is charged this much beyond its contexts."""
        contexts = sum(self.contexts.values())
        if size:  # give a wrong refund time to happen
            self.quota.used()
            time.sleep(0.1)
        ours = settled(lambda: self.quota.used() - contexts, lambda extra: abs(extra - size) <= SLACK)
        self.charges.append(f"{when}: {mib(ours)} (driver {mib(self.quota.oracle.total() - contexts)})")
        assert abs(ours - size) <= SLACK, f"expected {mib(size)} MiB at the last of {self.charges}"


@pytest.mark.parametrize("kind", KINDS)
def test_charged_once_until_the_last_holder_lets_go(machine, kind):
    pair = Pair(machine, machine.quota())
    pair.share(kind)
    pair.expect(BLOCK, "shared")
    assert pair.quota.status()["shared_bytes"] == BLOCK
    pair.importer.ask("drop")
    pair.expect(BLOCK, "importer let go")
    pair.exporter.ask("drop")
    pair.expect(0, "both let go")

    pair.share(kind)
    pair.exporter.ask("drop")
    pair.expect(BLOCK, "exporter freed")
    pair.importer.ask("drop")
    pair.expect(0, "both let go")

    pair.share(kind)
    pair.kill_exporter()
    pair.expect(BLOCK, "exporter killed")
    pair.importer.ask("drop")
    pair.expect(0, "importer let go")
    record(f"shared-{kind}", charged_mib=pair.charges)
    pair.quota.agreed_count("at the end")


def test_charged_while_only_a_descriptor_holds_it(machine):
    pair = Pair(machine, machine.quota())
    pair.export("vmm")
    pair.exporter.ask("drop")
    pair.expect(BLOCK, "descriptor in the socket")
    pair.receive()
    pair.expect(BLOCK, "descriptor received")
    pair.importer.ask("close-descriptor")
    pair.expect(0, "descriptor closed")

    pair.export("vmm")
    pair.receive()
    pair.kill_exporter()
    pair.expect(BLOCK, "exporter killed")
    pair.importer.ask("import")
    pair.expect(BLOCK, "imported")
    pair.importer.ask("drop")
    pair.expect(0, "importer let go")
    record("shared-descriptor-only", charged_mib=pair.charges)


@pytest.mark.parametrize("kind", KINDS)
def test_import_from_outside_is_charged_and_never_refused(machine, kind):
    limit = 2 * GIB
    pair = Pair(machine, machine.quota("--memory", "2G"), exporter_inside=False)
    pair.export(kind)
    pair.receive()
    pair.expect(0, "before the import")
    pair.importer.ask("import")
    pair.expect(BLOCK, "imported")
    pair.importer.ask("drop")
    pair.exporter.ask("drop")
    pair.expect(0, "let go")

    pair.share(kind, limit)
    pair.expect(limit, "past the limit")
    assert pair.importer.ask("memory")["free"] == 0
    assert pair.quota.status()["free_bytes"] == 0
    assert "CUDA_ERROR_OUT_OF_MEMORY" in pair.importer.error_of("take", "driver", 32 * MIB)
    pair.importer.ask("drop")
    pair.importer.ask("take", "driver", BLOCK)
    pair.expect(BLOCK, "own memory afterwards")
    record(f"imported-{kind}", charged_mib=pair.charges)


@pytest.mark.parametrize("kind", KINDS)
def test_two_importers_of_outside_memory_pay_once(machine, kind):
    quota = machine.quota()
    ours, theirs = zip(*(socket.socketpair() for _ in range(3)))
    ends = [end.fileno() for end in theirs]
    exporter, *importers = (home.start(cuda_workload(), descriptors=[end])
                            for home, end in zip([machine, quota, quota], ends))
    for workload in (exporter, *importers):
        workload.ask("init")
    contexts = quota.agreed_count("before sharing")
    exporter.ask("export", kind, BLOCK, ends[0])
    offer, descriptors, _, _ = socket.recv_fds(ours[0], 4096, 1)
    for importer, relay, end in zip(importers, ours[1:], ends[1:]):
        socket.send_fds(relay, [offer], descriptors) if descriptors else relay.send(offer)
        importer.ask("receive", end)
        importer.ask("import")
    charges = [quota.used() - contexts]
    for importer in importers:
        importer.ask("drop")
        charges.append(quota.used() - contexts)
    for descriptor in descriptors:
        os.close(descriptor)
    record(f"two-importers-{kind}", charged_mib=[mib(charge) for charge in charges])
    assert charges == pytest.approx([BLOCK, BLOCK, 0], abs=SLACK)


@pytest.mark.lengthy
@pytest.mark.parametrize("kind, count", [("vmm", 10000), ("ipc", 1000)])
def test_no_drift(machine, kind, count):
    pair = Pair(machine, machine.quota())

    def rounds(number):
        pair.both(["rounds", "exporter", kind, number, pair.exporter_end],
                  ["rounds", "importer", kind, number, pair.importer_end])

    rounds(24)
    start = pair.quota.agreed_count("after one round in each order")
    began = time.monotonic()
    for _ in range(count // 200):  # few at a time: on a busy card, an IPC round can take 50 ms
        rounds(200)
    seconds = time.monotonic() - began
    ours, drivers = pair.quota.counts()
    record(f"drift-{kind}", rounds=count, seconds=f"{seconds:.1f}", start_mib=mib(start), ours_mib=mib(ours),
           driver_mib=mib(drivers))
    assert same_mib(ours, start) and same_mib(ours, drivers)
    assert pair.quota.status()["refusals"] == 0


@pytest.mark.lengthy
def test_torch_multiprocessing(machine):
    quota = machine.quota()
    parent = quota.start(python_workload("torch_sharing.py", needs=["torch"]))
    quota.oracle.watch(parent.ask("init")["child"])
    start = quota.agreed_count("before sharing")
    assert parent.ask("share", BLOCK)["seen"] == 1
    shared = quota.agreed_count("shared")
    parent.ask("drop-ours")
    held_by_child = quota.used()
    parent.ask("drop-theirs")
    end = quota.agreed_count("after both let go")
    record("torch-multiprocessing", start_mib=mib(start), shared_mib=mib(shared),
           held_by_child_mib=mib(held_by_child), end_mib=mib(end))
    assert [shared - start, held_by_child - start, end - start] == pytest.approx([BLOCK, BLOCK, 0], abs=SLACK)
