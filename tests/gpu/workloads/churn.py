"""Forks PyTorch jobs and kills them. It imports torch once and never touches the GPU itself, so a job can
start the moment that its predecessor has been reaped."""
import os
import random
import signal
import time

from protocol import serve

MIB = 1 << 20
BALLAST = 1536 * MIB


def take(torch, size):
    return torch.empty(size, dtype=torch.uint8, device="cuda").fill_(1)


def modest(torch, dice):
    """Trains beside a fixed ballast: about 2.4 GiB with the context, and never 3."""
    kept = [take(torch, BALLAST)]
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 8)).cuda()
    while True:
        kept.append(take(torch, dice.randrange(1, 128) * MIB))
        model(torch.randn(dice.randrange(1, 512), 1024, device="cuda")).square().mean().backward()
        with torch.no_grad():
            for weights in model.parameters():
                weights.sub_(weights.grad, alpha=0.01)
        model.zero_grad()
        kept.pop()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        yield "step"


def greedy(torch, dice):
    """Takes whatever it can get, and frees nothing."""
    kept = [take(torch, MIB)]
    while True:
        try:
            kept.append(take(torch, dice.choice((2, 20, 64, 256, 512)) * MIB))
            yield "granted"
        except torch.cuda.OutOfMemoryError:
            yield "refused"


def run_job(torch, kind, seed, parent, report):
    try:
        for event in {"modest": modest, "greedy": greedy}[kind](torch, random.Random(seed)):
            if os.getppid() != parent:
                break
            os.write(report, f"{event}\n".encode())
            time.sleep(0.02)
    except Exception as error:
        os.write(report, f"failed {type(error).__name__}: {' '.join(str(error).split())[:300]}\n".encode())
    finally:
        os._exit(0)


class Nursery:
    def init(self):
        import torch
        self.torch = torch
        self.reports = {}

    def start(self, kind, seed):
        parent = os.getpid()
        reading, writing = os.pipe()
        job = os.fork()
        if job == 0:
            run_job(self.torch, kind, seed, parent, writing)
        os.close(writing)
        os.set_blocking(reading, False)
        self.reports[job] = reading
        return {"job": job}

    def kill(self, job):
        os.kill(job, signal.SIGKILL)
        _, status = os.waitpid(job, 0)
        with open(self.reports.pop(job), "rb") as report:
            events = (report.read() or b"").decode(errors="replace").splitlines()
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) != signal.SIGKILL:
            events.append(f"failed by signal {os.WTERMSIG(status)}")
        return {"steps": events.count("step"), "refused": events.count("refused"),
                "failures": [event for event in events if event.startswith("failed")]}

    def replace(self, job, kind, seed):
        return {**self.kill(job), **self.start(kind, seed)}


if __name__ == "__main__":
    serve(Nursery())
