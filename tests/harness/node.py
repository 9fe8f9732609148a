"""Records in the node directory, as another program could write them."""

import fcntl
import os
import struct
import time
from pathlib import Path

ARRIVING, WAITING, STARTING, RUNNING = range(1, 5)
PROCESS_ID = "QQiI"
CHECKED = struct.Struct(f"<4Q{PROCESS_ID}{PROCESS_ID}IIiIqq72s")
GPU = struct.Struct("<16sIiQ5QII")


def node_dir():
    return Path(os.environ["GPUQUOTA_NODE_DIR"])


def record_path(number):
    return node_dir() / f"gpuquota-node-{number:016x}.record"


def hash_bytes(data):
    """That of src/util/hash.c."""
    value = 0xcbf29ce484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001b3 % (1 << 64)
    return value or 1


def encode_record(number, name=b"forged", state=WAITING, uuids=(), reserved=0, heartbeat=None, pid=0,
                  version=1, extra=b""):
    """`extra` lengthens the header, as a later release might."""
    checked = CHECKED.pack(number, number, 0, 0, 0, 0, pid, 0, 0, 0, 0, 0, state, 0, 0, 1, 1, 0, name) + extra
    header_size = 32 + len(checked)
    for index, uuid in enumerate(uuids):
        checked += GPU.pack(bytes.fromhex(uuid[4:].replace("-", "")), 0, index, 0, 0, reserved, 0, 0, 0, 0, 0)
    heartbeat = time.monotonic_ns() if heartbeat is None else heartbeat
    return struct.pack("<8s4HqQ", b"gqrecord", version, header_size, GPU.size, len(uuids), heartbeat,
                       hash_bytes(checked)) + checked


def publish(number, contents):
    """The record is alive until the file that this returns is closed."""
    file = open(record_path(number), "w+b", buffering=0)
    file.write(contents)
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 1, 0))
    return file
