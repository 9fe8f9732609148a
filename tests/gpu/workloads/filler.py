"""A neighbour that fills the card, keeps asking for more, and keeps whatever it gets."""
import threading
import time

from libcuda import Libcuda
from protocol import serve

MIB = 1 << 20


class Filler:
    def __init__(self):
        self.cuda = Libcuda()
        self.cuda.create_context()

    def gets(self, size):
        try:
            self.cuda.allocate(size)
            return True
        except RuntimeError:
            return False

    def fill(self):
        taken = 0
        for size in (MIB << shift for shift in range(15, 0, -1)):
            while self.gets(size):
                taken += size
        return {"bytes": taken}

    def leave(self, room):
        """Fills the card but for `room` bytes, and less than 2 MiB more."""
        for size in (MIB << shift for shift in range(15, 0, -1)):
            while self.cuda.free_bytes() - size >= room and self.gets(size):
                pass
        return {"free": self.cuda.free_bytes()}

    def borrow(self, count, size):
        self.borrowed = [self.cuda.allocate(size) for _ in range(count)]

    def give_one_back(self):
        self.cuda.call("cuMemFree_v2", self.borrowed.pop())

    def retry(self, mebibytes, pause_ms):
        self.tries, self.won, self.goes_on = 0, 0, True
        self.thread = threading.Thread(target=self.keep_asking, args=(mebibytes * MIB, pause_ms / 1000))
        self.thread.start()

    def keep_asking(self, size, pause):
        self.cuda.call("cuCtxSetCurrent", self.cuda.context)
        while self.goes_on:
            self.won += self.gets(size)
            self.tries += 1
            if pause:
                time.sleep(pause)

    def wins(self):
        return {"wins": self.won}

    def stop(self):
        self.goes_on = False
        self.thread.join()
        return {"tries": self.tries, "wins": self.won}


serve(Filler())
