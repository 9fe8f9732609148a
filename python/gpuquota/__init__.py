"""Exact GPU memory figures for a program that runs under `gpuquota run`.

    with gpuquota.peak() as p:
        train_one_epoch()
    print(p.bytes, p.by_gpu)

The figures cover all the processes of the quota, with their contexts and whatever they have cached. GPUs are
numbered as by nvidia-smi, whatever CUDA_VISIBLE_DEVICES says.
"""

from __future__ import annotations

import os
import threading
import warnings
from dataclasses import dataclass
from typing import Iterable

from . import _library
from ._library import Error, NoQuotaError

__all__ = ["Error", "GpuUsage", "NoQuotaError", "Peak", "Usage", "mark", "peak", "usage"]
__version__ = "0.2.0"


@dataclass(frozen=True)
class GpuUsage:
    """The quota's figures for one GPU or MIG instance."""

    index: int
    uuid: str
    mig_instance: int | None
    size_bytes: int
    #: The tightest limit of this quota and those around it, and the room under them. None without a limit.
    limit_bytes: int | None
    free_bytes: int | None
    used_bytes: int
    #: The peak of the whole run.
    peak_bytes: int


@dataclass(frozen=True)
class Usage:
    """The quota's figures at one moment, for the GPUs on which it has asked for memory."""

    name: str
    gpus: tuple[GpuUsage, ...]

    @property
    def by_gpu(self) -> dict[int, int]:
        """The bytes in use on each GPU, by its index."""
        return _by_index((gpu.index, gpu.used_bytes) for gpu in self.gpus)

    @property
    def bytes(self) -> int:
        """The bytes in use on the fullest GPU."""
        return max(self.by_gpu.values(), default=0)


class Peak:
    """The highest use during a `with` block. Inside the block, it is the highest so far."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # another thread may read while the block ends
        self._interval: int | None = None
        self._pid = 0
        self._result: dict[int, int] | None = None

    def __enter__(self) -> Peak:
        if self._interval:
            raise Error("this peak is being measured already; call gpuquota.peak() again for another")
        self._pid, self._result = os.getpid(), None
        self._interval = _library.call("gpuquota_peak_open")
        return self

    def __exit__(self, raised: type[BaseException] | None, *details: object) -> None:
        if os.getpid() != self._pid:
            return  # a forked child must leave its parent's measurement running
        with self._lock:
            try:
                self._result = self.by_gpu
            except Error:
                if not raised:  # else the block's own exception is the one that its caller handles
                    raise
            finally:
                interval, self._interval = self._interval, None
                if interval:
                    _library.load().gpuquota_peak_close(interval)

    @property
    def by_gpu(self) -> dict[int, int]:
        """The peak of each GPU in bytes, by its index. The peaks need not be simultaneous."""
        if self._interval and os.getpid() != self._pid:
            raise Error("this peak belongs to the parent process; call gpuquota.peak() again in the child")
        with self._lock:
            if self._result is not None:
                return dict(self._result)
            if not self._interval:
                raise Error("this peak has not been measured; use it as: with gpuquota.peak() as p")
            figures = _library.Figures()
            _library.call("gpuquota_peak_read", self._interval, figures)
        return _by_index((gpu.index, gpu.peak) for gpu in figures.sorted_gpus())

    @property
    def bytes(self) -> int:
        """The peak of the fullest GPU."""
        return max(self.by_gpu.values(), default=0)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has the figures alone, so a worker can return its peak."""
        return Peak, (), {"_result": self.by_gpu}

    def __repr__(self) -> str:
        try:
            return f"<Peak bytes={self.bytes} by_gpu={self.by_gpu}>"
        except Error:
            return "<Peak, not measured>"


def _by_index(figures: Iterable[tuple[int, int]]) -> dict[int, int]:
    """The MIG instances of a GPU share its index, which then stands for the fullest."""
    return dict(sorted(figures))


def peak() -> Peak:
    """Measures the quota's highest use during a `with` block, including what it held at the start.

    No spike is too brief to count. Blocks may nest and overlap, and the run's own peaks are unaffected.
    Raises NoQuotaError outside a quota.
    """
    _library.load()
    return Peak()


def usage() -> Usage:
    """Returns the quota's present figures. Raises NoQuotaError outside a quota."""
    figures = _library.Figures()
    _library.call("gpuquota_usage", figures)
    return Usage(figures.name.decode(errors="replace"), tuple(
        GpuUsage(index=gpu.index, uuid=gpu.uuid.decode(),
                 mig_instance=None if gpu.mig_instance < 0 else gpu.mig_instance, size_bytes=gpu.size,
                 limit_bytes=None if gpu.limit == _library.NO_LIMIT else gpu.limit,
                 free_bytes=None if gpu.free == _library.NO_LIMIT else gpu.free,
                 used_bytes=gpu.used, peak_bytes=gpu.peak)
        for gpu in figures.sorted_gpus()))


def mark(label: str) -> None:
    """Labels this instant in the profile of `gpuquota run --profile`. Without a profile it does nothing.

    A label of over 76 bytes of UTF-8 is cut, with a warning. Raises NoQuotaError outside a quota.
    """
    if not isinstance(label, str):
        raise TypeError(f"a mark's label must be a str, not {type(label).__name__}")
    if not label.strip():
        raise ValueError("a mark's label must not be empty")
    text = label.replace("\0", "?").encode(errors="replace")
    if len(text) > _library.LABEL_BYTES:
        warnings.warn(f"a mark's label is cut to {_library.LABEL_BYTES} bytes", stacklevel=2)
        text = text[:_library.LABEL_BYTES - 3].decode(errors="ignore").encode() + b"..."
    _library.call("gpuquota_mark", text)
