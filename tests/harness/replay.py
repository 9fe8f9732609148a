"""Plays a recorded trace through the library, in a process that has libreplay_driver.so beneath it.

The driver's answers are the recorded ones, not the simulator's. docs/testing.md has the format.
"""

import collections
import ctypes
import struct
import tempfile
from ctypes import c_int, c_ulong, c_void_p

CONTROL, ALLOC, FREE, VERSION = 0x2A, 0x2B, 0x29, 0xD2
Record = collections.namedtuple("Record", "fd number result before after params_before params_after")
libc = ctypes.CDLL(None)


def word(data, offset, layout="I"):
    return struct.unpack_from("<" + layout, data, offset)[0]


def parse(line):
    """A Record with its blocks at their full length, or a figure in bytes."""
    if line.startswith("figure"):
        return int(line.split()[1]) << 20
    _, fd, number, result, *blocks = line.split()
    number = int(number, 16)
    blocks = [bytes.fromhex(block.strip("-")) for block in blocks]
    body = [block.ljust(number >> 16 & 0x3FFF, b"\0") for block in blocks[:2]]
    size = word(body[0], 24) if number & 0xFF == CONTROL else 128 if number & 0xFF == ALLOC else 0
    return Record(int(fd), number, int(result), *body, *(block.ljust(size, b"\0") for block in blocks[2:]))


def read(path):
    """(the driver's version, the records and figures)"""
    with open(path) as file:
        version, *lines = (line for line in file if not line.startswith("#"))
    return version.split()[1], [parse(line) for line in lines]


def video_bytes(record):
    """What the driver gave for this request, if it is one for video memory."""
    is_video = record.number & 0xFF == ALLOC and word(record.before, 12) == 0x40
    return word(record.params_after, 64, "Q") if is_video else 0


def question(number, body, params):
    """What a request asks, without its pointers and its proposed tag."""
    if number & 0xFF != CONTROL:
        return number
    return body[:12], params if word(body, 8) != 0x410120 else None


class Player:
    def __init__(self, path):
        self.version, self.steps = read(path)
        self.position = 0
        self.files = collections.defaultdict(tempfile.TemporaryFile)
        self.playing, self.forwarded, self.unanswered = None, False, []
        self.memory_info = {}
        self.callback = ctypes.CFUNCTYPE(c_int, c_int, c_ulong, c_void_p)(self.answer)
        c_void_p.in_dll(libc, "replay_answer").value = ctypes.cast(self.callback, c_void_p).value

    def recorded_answer(self, number, argument):
        """For a question of the library's own: the nearest record that asks the same."""
        body = ctypes.string_at(argument, number >> 16 & 0x3FFF)
        params = number & 0xFF == CONTROL and ctypes.string_at(word(body, 16, "Q"), word(body, 24))
        for step in self.steps[self.position:] + self.steps[:self.position][::-1]:
            if isinstance(step, Record) and step.number == number and (
                    question(number, step.before, step.params_before) == question(number, body, params)):
                return step
        self.unanswered.append(body.hex())

    def answer(self, _, number, argument):
        if number & 0xFF == VERSION:
            ctypes.memmove(argument + 8, self.version.encode(), len(self.version))
            return 0
        is_the_programs = argument == self.playing
        self.forwarded |= is_the_programs
        record = self.steps[self.position] if is_the_programs else self.recorded_answer(number, argument)
        if not record:
            return -1
        after = bytearray(record.after)
        if record.params_after:
            after[16:24] = ctypes.string_at(argument + 16, 8)
            if word(after, 16, "Q"):
                ctypes.memmove(word(after, 16, "Q"), record.params_after, len(record.params_after))
        ctypes.memmove(argument, bytes(after), len(after))
        return record.result

    def send(self, record):
        """Returns the request and its parameters as the program gets them back."""
        body, params = (ctypes.create_string_buffer(data) for data in (record.before, record.params_before))
        if record.params_before and word(body, 16, "Q"):
            struct.pack_into("<Q", body, 16, ctypes.addressof(params))
        self.playing, self.forwarded = ctypes.addressof(body), False
        result = libc.ioctl(self.files[record.fd].fileno(), c_ulong(record.number), body)
        assert result == record.result and not self.unanswered, self.unanswered
        return body.raw, params.raw

    def play(self):
        """Goes on to the next ("figure", bytes), ("refused", position, status) or ("end",)."""
        while self.position < len(self.steps):
            step = self.steps[self.position]
            event = ("figure", step) if isinstance(step, int) else None
            if not event:
                body, params = self.send(step)
                if not self.forwarded:
                    event = "refused", self.position, word(body, 40)
                elif step.number & 0xFF == CONTROL and word(body, 8) == 0x20801303:
                    for at in range(4, 4 + 8 * word(params, 0), 8):
                        self.memory_info[word(params, at)] = word(params, at + 4) << 10
            self.position += 1
            if event:
                return event
        return ("end",)
