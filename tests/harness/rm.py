"""Raw requests to the kernel driver, laid out for the version that it reports.

They go through libc's `ioctl` symbol, so preloads see them.
A bad status raises Error; a failed ioctl, OSError.
"""

import ctypes
import itertools
import os
import struct

ALLOC_MEMORY, ALLOC_OBJECT, FREE, CONTROL, ALLOC = 0x27, 0x28, 0x29, 0x2A, 0x2B
DUP, SHARE, HEAP = 0x34, 0x35, 0x4A
CARD_INFO, REGISTER_FD, CHECK_VERSION, TRANSFER = 0xC8, 0xC9, 0xD2, 0xD3
SYSTEM_MEMORY, VIDEO_MEMORY, DEVICE, SUBDEVICE, VIRTUAL_MEMORY = 0x3E, 0x40, 0x80, 0x2080, 0x50A0
CHANNEL_GROUP, COMPUTE, GRAPHICS, MIG_SUBSCRIPTION = 0xA06C, 0xCBC0, 0xCB97, 0xC637
NO_PERMISSION, INVALID_ARGUMENT, INVALID_CLIENT, WRONG_PARAMS = 0x1B, 0x1F, 0x23, 0x3A
NO_MEMORY, NOT_SUPPORTED, NOT_FOUND, OVER_CGROUP_LIMIT = 0x51, 0x56, 0x57, 0x8D
RAM_SIZE, TOTAL_RAM_SIZE, HEAP_SIZE, HEAP_FREE = 0x07, 0x08, 0x09, 0x16
SMALL_PAGES, BIG_PAGES, HUGE_PAGES, IN_HOST_MEMORY = 1 << 23, 2 << 23, 3 << 23, 1 << 25
FLAG_HANDLE_PROVIDED, FLAG_VIRTUAL = 0x4000, 0x80000

_libc = ctypes.CDLL(None, use_errno=True)


class Error(Exception):
    def __init__(self, status):
        super().__init__(f"status {status:#x}")
        self.status = status


def status_of(action, *arguments, **keywords):
    """The driver's status for one of this module's calls: 0, or the error that it raised."""
    try:
        action(*arguments, **keywords)
    except Error as error:
        return error.status
    return 0


def driver_version():
    with open("/sys/module/nvidia/version") as file:
        return tuple(int(part) for part in file.read().split("."))


def ways():
    """The values of `way` that Client.allocate accepts on this driver."""
    retired = ["heap-depth"] if driver_version() < (530,) else []
    return ["long", "short", "heap", "heap-pitch", "heap-range", *retired]


def block(size, layout="", *values):
    """A zeroed buffer that begins with the packed values."""
    buffer = ctypes.create_string_buffer(size)
    struct.pack_into("<" + layout, buffer, 0, *values)
    return buffer


def field(buffer, offset, layout="I"):
    return struct.unpack_from("<" + layout, buffer, offset)[0]


def put(buffer, offset, layout, *values):
    struct.pack_into("<" + layout, buffer, offset, *values)


def address(buffer):
    return 0 if buffer is None else ctypes.addressof(buffer)


def ioctl(fd, escape, buffer, size=None, wrapped=False):
    size = len(buffer) if size is None else size
    if wrapped:
        return ioctl(fd, TRANSFER, block(16, "IIQ", escape, size, address(buffer)))
    if _libc.ioctl(fd, ctypes.c_ulong(3 << 30 | size << 16 | ord("F") << 8 | escape), buffer) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def open_control():
    return os.open("/dev/nvidiactl", os.O_RDWR)


def cards(fd):
    """{minor: gpu_id}"""
    buffer = block(72 * 32)
    ioctl(fd, CARD_INFO, buffer)
    return {field(buffer, at + 56): field(buffer, at + 16)
            for at in range(0, len(buffer), 72) if field(buffer, at, "B")}


class Client:
    """A client, with a device and a subdevice on one GPU unless `minor` is None.

    `wrapped` sends every request inside XFER_CMD. `growth` is the simulator's --grow-alloc.
    """

    def __init__(self, minor=0, fd=None, wrapped=False, growth=0):
        self.version = driver_version()
        self.fd = open_control() if fd is None else fd
        self.wrapped, self.growth = wrapped, growth
        self.handles = itertools.count(0x1000)
        self.device_fds = []
        self.handle = 0
        self.handle = self.alloc(0, 0x41, handle=0)
        if minor is not None:
            self.device, self.subdevice = self.attach(minor)

    def close(self):
        """Closes its descriptors and frees nothing."""
        for fd in [self.fd, *self.device_fds]:
            os.close(fd)

    def request(self, escape, buffer, status_at, fd=None):
        ioctl(self.fd if fd is None else fd, escape, buffer, wrapped=self.wrapped)
        if field(buffer, status_at):
            raise Error(field(buffer, status_at))
        return buffer

    def alloc(self, parent, class_id, params=None, handle=None, form="long"):
        """Returns the handle. With handle=0 the driver picks it."""
        if form == "short":
            size, status_at = 32, 24 if self.version < (535,) else 28
        else:
            size = (40 if self.version < (535,) else 48) + self.growth
            status_at = (32 if self.version < (525,) else 36 if self.version < (535,) else 40) + self.growth
        handle = next(self.handles) if handle is None else handle
        buffer = block(size, "IIIIQ", self.handle, parent, handle, class_id, address(params))
        return field(self.request(ALLOC, buffer, status_at), 8)

    def alloc_object(self, parent, class_id):
        buffer = block(20, "IIII", self.handle, parent, next(self.handles), class_id)
        return field(self.request(ALLOC_OBJECT, buffer, 16), 8)

    def control(self, handle, command, params, size=None):
        size = len(params) if size is None else size
        self.request(CONTROL, block(32, "IIIIQI", self.handle, handle, command, 0, address(params), size), 28)
        return params

    def device_instance(self, minor):
        return field(self.control(self.handle, 0x205, block(32, "I", cards(self.fd)[minor])), 8)

    def attach(self, minor):
        """Returns (device, subdevice)."""
        self.device_fds.append(os.open(f"/dev/nvidia{minor}", os.O_RDWR))
        device = self.alloc(self.handle, DEVICE, block(56, "I", self.device_instance(minor)))
        return device, self.alloc(device, SUBDEVICE, block(4))

    def register(self):
        """Links the latest device descriptor to the control file, which it then keeps alive."""
        ioctl(self.device_fds[-1], REGISTER_FD, block(4, "i", self.fd))

    def subscribe(self, swizz_id):
        return self.alloc(self.subdevice, MIG_SUBSCRIPTION, block(16, "QI", 0, swizz_id))

    def engine(self, class_id=COMPUTE):
        """Puts this process in NVML's compute or graphics list. Returns the channel group."""
        group = self.alloc(self.device, CHANNEL_GROUP)
        self.alloc(group, class_id)
        return group

    def allocate(self, size, way="long", parent=None, handle=None, attr=0, flags=0, class_id=VIDEO_MEMORY):
        """Returns (handle, the size that the driver wrote back). See ways()."""
        parent = parent or self.device
        if way.startswith("heap"):
            return self._heap_allocate(size, way, parent, handle, attr, flags)
        params_size = 120 if self.version < (545,) else 128
        params = block(params_size, "III12xI36xQ", self.handle, 0, flags, attr, size)
        return self.alloc(parent, class_id, params, handle, way), field(params, 64, "Q")

    def _heap_allocate(self, size, way, parent, handle, attr, flags):
        function, attr_at, size_at = {"heap": (2, 56, 88), "heap-pitch": (6, 64, 88),
                                      "heap-range": (14, 56, 80), "heap-depth": (1, 68, 88)}[way]
        handle = next(self.handles) if handle is None else handle
        buffer = block(184, "III", self.handle, parent, function)
        put(buffer, 44, "III", handle, 0, flags | (FLAG_HANDLE_PROVIDED if handle else 0))
        put(buffer, attr_at, "I", attr)
        pitch = min(size & -size, 4096) or 1
        if way == "heap-pitch":
            put(buffer, 56, "II", size // pitch, pitch)
        elif way == "heap-depth":
            put(buffer, 56, "III", 8, pitch, size // pitch)
        else:
            put(buffer, size_at, "Q", size)
        self.request(HEAP, buffer, 20)
        return field(buffer, 44), field(buffer, size_at, "Q")

    def alloc_memory(self, class_id, size=1):
        """RM_ALLOC_MEMORY, which needs register() first. Returns (handle, limit)."""
        handle = next(self.handles)
        buffer = block(56, "IIIII12xQ", self.handle, self.device, handle, class_id, 0, size - 1)
        return handle, field(self.request(ALLOC_MEMORY, buffer, 40, self.device_fds[-1]), 32, "Q")

    def free(self, handle, way="free"):
        """`way` is "free" or "heap"."""
        if way == "heap":
            self.request(HEAP, block(184, "III32xII", self.handle, self.device, 3, handle, 1), 20)
        else:
            self.request(FREE, block(16, "III", self.handle, 0, handle), 12)

    def share(self, handle):
        self.request(SHARE, block(24, "IIIIH", self.handle, handle, 0, 1, 1), 20)

    def dup(self, source_client, source_handle, parent=None, handle=None):
        handle = next(self.handles) if handle is None else handle
        buffer = block(28, "IIIII", self.handle, parent or self.device, handle, source_client, source_handle)
        return field(self.request(DUP, buffer, 24), 8)

    def export_one(self, handle):
        """EXPORT_OBJECT_TO_FD. Returns a new descriptor."""
        fd = open_control()
        self.control(self.handle, 0x3D05, block(24, "IIIIi", 1, self.device, self.device, handle, fd))
        return fd

    def import_one(self, fd):
        params = block(20, "iIIII", fd, 1, self.device, self.device, next(self.handles))
        return field(self.control(self.handle, 0x3D06, params), 16)

    def create_export(self, capacity):
        fd = open_control()
        self.control(self.handle, 0x3D0A, block(76, "IH66xi", self.device, capacity, fd))
        return fd

    def export(self, handles, fd=None, index=0):
        """EXPORT_OBJECTS_TO_FD, into a new descriptor unless one is given. A handle of 0 empties its slot."""
        fd = open_control() if fd is None else fd
        params = block(2128, f"iIH66x{len(handles)}I", fd, self.device, 512, *handles)
        put(params, 2124, "HH", len(handles), index)
        self.control(self.handle, 0x3D0B, params)
        return fd

    def import_(self, fd, count=1, index=0):
        """IMPORT_OBJECTS_FROM_FD. Returns the new handles."""
        handles = [next(self.handles) for _ in range(count)]
        params = block(652, f"iI{count}I", fd, self.device, *handles)
        put(params, 648, "HH", count, index)
        self.control(self.handle, 0x3D0C, params)
        return handles

    def export_instance(self, fd):
        params = block(76 if self.version < (545,) else 80, "i", fd)
        return field(self.control(self.handle, 0x3D08, params), 4)

    def _info_list(self, handle, command, indexes):
        entries = block(8 * len(indexes), "I4x" * len(indexes), *indexes)
        self.control(handle, command, block(16, "I4xQ", len(indexes), address(entries)))
        return [field(entries, 8 * i + 4) for i in range(len(indexes))]

    def surface_size(self, handle):
        return self._info_list(handle, 0x410110, [7])[0] * 4096

    def set_tag(self, handle, tag):
        self.control(handle, 0x410120, block(4, "I", tag))

    def get_tag(self, handle):
        return field(self.control(handle, 0x410121, block(4)), 0)

    def fb_info(self, *indexes, version=2):
        """Bytes, for each index."""
        if version == 1:
            return [kib * 1024 for kib in self._info_list(self.subdevice, 0x20801301, indexes)]
        sizes = (580, 1028), (560, 460), (545, 444), (0, 436)
        size = next(size for since, size in sizes if self.version >= (since,))
        params = self.control(self.subdevice, 0x20801303, block(size, "I" + "I4x" * len(indexes),
                                                                len(indexes), *indexes))
        return [field(params, 8 + 8 * i) * 1024 for i in range(len(indexes))]

    def heap_info(self):
        """(total, free, the largest free block)"""
        buffer = self.request(HEAP, block(184, "III", self.handle, self.device, 5), 20)
        return field(buffer, 24, "Q"), field(buffer, 32, "Q"), field(buffer, 56, "Q")

    def uuid(self):
        return self.control(self.subdevice, 0x2080014A, block(268)).raw[12:].split(b"\0")[0].decode()

    def pids(self, class_id=SUBDEVICE):
        params = self.control(self.subdevice, 0x2080018D, block(3812, "II", 0, class_id))
        return [field(params, 12 + 4 * i) for i in range(field(params, 8))]

    def pid_info(self, pid):
        """(private, shared and owned, shared and duplicated)"""
        params = self.control(self.subdevice, 0x2080018E, block(14408, "I4xI", 1, pid))
        return struct.unpack_from("<QQQ", params, 24)

    def samples(self):
        """[(pid, hundredths of a percent, whether it is marked as untranslated)] for the graphics engine."""
        count, size, stride = 72, 776, 128
        if self.version < (570,):
            size, stride = 472 if self.version < (550,) else 704, 116
        if self.version < (515, 86) or self.version[0] == 520:
            count = 100
        params = self.control(self.subdevice, 0x20802096, block(16 + count * size, "II", 2, count * size))
        records = (16 + i * size + 8 + stride for i in range(count))
        return [(field(params, at + 8), field(params, at), stride > 120 and field(params, at + 120, "Q") > 0)
                for at in records if field(params, at + 8) not in (0, 0xFFFFFFFF)]
