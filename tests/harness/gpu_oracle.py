"""The oracle: NVML's per-process figures, read by the test process, which has no library in it."""
import threading
import time

# Each reading takes the driver's lock, which the workloads of every parallel test need too. So the pause
# between readings grows with their cost, within these bounds.
POLL_SECONDS = 0.01
POLL_SECONDS_MAX = 0.15
PAUSE_PER_READING = 40


class Card:
    """The first GPU, as it really is."""

    def __init__(self, nvml):
        self.nvml = nvml
        nvml.nvmlInit()
        self.handle = nvml.nvmlDeviceGetHandleByIndex(0)
        uuid = nvml.nvmlDeviceGetUUID(self.handle)
        self.uuid = uuid.decode() if isinstance(uuid, bytes) else uuid

    def memory(self):
        return self.nvml.nvmlDeviceGetMemoryInfo(self.handle)

    def processes(self, graphics=False):
        """Bytes by PID. A reading can fail while other processes come and go, so it is tried again."""
        query = (self.nvml.nvmlDeviceGetGraphicsRunningProcesses if graphics
                 else self.nvml.nvmlDeviceGetComputeRunningProcesses)
        for tries_left in reversed(range(20)):
            try:
                return {process.pid: process.usedGpuMemory or 0 for process in query(self.handle)}
            except self.nvml.NVMLError:
                if not tries_left:
                    raise
                time.sleep(POLL_SECONDS)

    def sampled_pids(self):
        """The processes in the driver's recent utilisation samples."""
        try:
            return {sample.pid for sample in self.nvml.nvmlDeviceGetProcessUtilization(self.handle, 0)}
        except self.nvml.NVMLError_NotFound:
            return set()


class Oracle:
    """The driver's count for the processes of one quota: now, and the most it has been."""

    def __init__(self, card):
        self.card = card
        self.pids = frozenset()
        self.graphics = False
        self.maximum = 0
        self.lock = threading.Lock()
        self.stopped = threading.Event()
        self.failure = None
        self.poller = threading.Thread(target=self.poll, daemon=True)
        self.poller.start()

    def watch(self, pid):
        self.pids |= {pid}

    def by_process(self):
        with self.lock:
            listed = self.card.processes()
            if self.graphics:
                listed.update(self.card.processes(graphics=True))
            ours = {pid: used for pid, used in listed.items() if pid in self.pids}
            self.maximum = max(self.maximum, sum(ours.values()))
            return ours

    def total(self):
        return sum(self.by_process().values())

    def poll(self):
        try:
            pause = POLL_SECONDS
            while not self.stopped.wait(pause):
                began = time.monotonic()
                if self.pids:
                    self.by_process()
                cost = time.monotonic() - began
                pause = min(POLL_SECONDS + PAUSE_PER_READING * cost, POLL_SECONDS_MAX)
        except Exception as error:
            self.failure = error

    def stop(self):
        self.stopped.set()
        self.poller.join()
        assert self.failure is None, f"the oracle stopped polling: {self.failure!r}"
