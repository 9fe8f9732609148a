"""PyTorch loads for share.py: "training" of a small transformer, or a GPT-2 "tokens" loop (random weights).

It imports, then keeps off the GPU until the line "prepare BATCH...". It then answers "MODE START END STEPS
BATCH" as share_worker does, with the time at which each step or token was complete; it heeds only the times
and the batch size.
"""
import importlib
import json
import os
import sys
import time
from typing import Any

torch = importlib.import_module("torch")  # by name, so that type checking needs no PyTorch


class Training:
    """It waits for each step only once the next is queued, so that unlimited it never leaves the GPU idle.

    Otherwise throughput would be no measure of GPU time: with loss.item() in each step, this model idles
    a tenth of the time, and a true share of 75 gives 84% of the unlimited throughput.
    """
    WIDTH = 1024
    TOKENS = 256
    queued: Any = None

    def prepare(self, batches: list[int]) -> None:
        with torch.device("cuda"):
            self.model = torch.nn.Sequential(*(
                torch.nn.TransformerEncoderLayer(self.WIDTH, 16, 4 * self.WIDTH, batch_first=True)
                for _ in range(4)))
            self.data = torch.randn(max(batches), self.TOKENS, self.WIDTH)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)
        for batch in batches * 2:
            self.step(batch, 0)
        torch.cuda.synchronize()

    def step(self, batch: int, _number: int) -> None:
        self.optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(self.model(self.data[:batch]), self.data[:batch])
        loss.backward()
        self.optimizer.step()
        earlier, self.queued = self.queued, torch.cuda.current_stream().record_event()
        if earlier:
            earlier.synchronize()


class Tokens:
    LENGTH = 32  # then a new text begins, from one token, so that no step is a long prompt

    def __init__(self) -> None:
        transformers = importlib.import_module("transformers")
        self.model_class, self.config = transformers.GPT2LMHeadModel, transformers.GPT2Config()
        self.cache: Any = None

    def prepare(self, batches: list[int]) -> None:
        torch.set_grad_enabled(False)
        with torch.device("cuda"):
            self.model = self.model_class(self.config).eval()
        for batch in batches:
            for number in range(self.LENGTH):
                self.step(batch, number)

    def step(self, batch: int, number: int) -> None:
        if number % self.LENGTH == 0:
            self.cache = None
            self.tokens = torch.ones(batch, 1, dtype=torch.long, device="cuda")
        output = self.model(input_ids=self.tokens, past_key_values=self.cache, use_cache=True)
        self.cache = output.past_key_values
        self.tokens = output.logits[:, -1].argmax(-1, keepdim=True)
        self.tokens.tolist()  # waits for the token, as a server must before it can send it


def run(load: Training | Tokens, start: float, end: float, batch: int) -> list[float]:
    times: list[float] = []
    time.sleep(max(0, start - time.monotonic()))
    while not times or times[-1] < end:
        load.step(batch, len(times))
        times.append(time.monotonic())
    return times


def main() -> None:
    load: Training | Tokens = Training() if sys.argv[1] == "training" else Tokens()
    for line in iter(sys.stdin.readline, ""):
        command, *words = line.split()
        if command == "prepare":
            load.prepare([int(word) for word in words])
            print("@" + json.dumps({"pid": os.getpid()}), flush=True)
        else:
            start, end, _, batch = words
            print("@" + json.dumps({"times": run(load, float(start), float(end), int(batch))}), flush=True)
    os._exit(0)  # PyTorch takes seconds to shut down in good order


if __name__ == "__main__":
    main()
