"""Reads and writes HAMi's cache file by its documented offsets, as the node's monitor does."""

import mmap
import struct

MAGIC = 19920718
SMALLEST = 2008952
SLOTS, SLOT_SIZE = 1856, 1960
WORDS = {"magic": 0, "major": 4, "minor": 8, "proc_num": 2008896, "utilization_switch": 2008900,
         "recent_kernel": 2008904, "priority": 2008908}


class Cache:
    """Maps the file once, so it goes stale if the library ever replaces the file."""

    def __init__(self, path):
        with open(path, "r+b") as file:
            self.data = mmap.mmap(file.fileno(), 0)
        assert len(self.data) >= SMALLEST
        assert (self["magic"], self["major"], self["minor"]) == (MAGIC, 1, 2)

    def __getitem__(self, name):
        return self.i32(WORDS[name])

    def __setitem__(self, name, value):
        struct.pack_into("=i", self.data, WORDS[name], value)

    def i32(self, offset):
        return struct.unpack_from("=i", self.data, offset)[0]

    def u64(self, offset):
        return struct.unpack_from("=Q", self.data, offset)[0]

    def uuids(self):
        return [self.data[64 + 96 * gpu:][:96].rstrip(b"\0").decode() for gpu in range(self.u64(56))]

    def limit(self, gpu=0):
        return self.u64(1600 + 8 * gpu)

    def sm_limit(self, gpu=0):
        return self.u64(1728 + 8 * gpu)

    def last_kernel_time(self):
        return self.u64(2008912)

    def slots(self):
        return [SLOTS + SLOT_SIZE * slot for slot in range(self["proc_num"])]

    def live_slots(self):
        return [slot for slot in self.slots() if self.i32(slot + 1928)]

    def processes(self, gpu=0):
        """PID: (context, module, data, total)"""
        return {self.i32(slot): tuple(self.u64(slot + 8 + 64 * gpu + field) for field in (0, 8, 16, 32))
                for slot in self.live_slots()}

    def used(self, gpu=0):
        return sum(self.u64(slot + 8 + 64 * gpu + 32) for slot in self.live_slots())

    def sm_util(self, gpu=0):
        return sum(self.u64(slot + 1176 + 48 * gpu) for slot in self.live_slots())

    def dead_slots_are_zero(self):
        return not any(any(self.data[slot:slot + SLOT_SIZE]) for slot in self.slots()
                       if not self.i32(slot + 1928))


def leave_as_hami_core(path):
    """A file of HAMi-core's size with one stale process in it, mapped as by a monitor that is running."""
    data = bytearray(SMALLEST + 1)
    struct.pack_into("=iii", data, 0, MAGIC, 1, 2)
    struct.pack_into("=iiii", data, WORDS["proc_num"], 1, 1, 2, 1)
    struct.pack_into("=i", data, SLOTS, 4321)
    for gpu in 0, 1:
        struct.pack_into("=5Q", data, SLOTS + 8 + 64 * gpu, 100, 200, 300, 0, 600)
    struct.pack_into("=i", data, SLOTS + 1928, 1)
    path.write_bytes(data)
    return Cache(path)
