"""The PyTorch loads of the benchmarks. All weights are random. A load's step() does one unit of work."""
import concurrent.futures
import importlib
import os
import time
from typing import Any, Callable

torch = importlib.import_module("torch")  # by name, so that type checking needs no PyTorch


class Load:
    """Most loads wait for a step only once the next is queued, so that unlimited they keep the GPU busy.

    Otherwise throughput would be no measure of GPU time: with loss.item() in each step, Training idles a
    tenth of the time, and a true share of 75 gives 84% of the unlimited throughput.
    """
    queued: Any = None

    def step(self) -> None:
        raise NotImplementedError

    def wait_for_previous_step(self) -> None:
        earlier, self.queued = self.queued, torch.cuda.current_stream().record_event()
        if earlier:
            earlier.synchronize()

    def is_over(self, end: float) -> bool:
        return time.monotonic() >= end

    def run(self, end: float) -> list[float]:
        """When each step was complete."""
        times: list[float] = []
        while not times or not self.is_over(end):
            self.step()
            times.append(time.monotonic())
        return times


class Training(Load):
    """A small transformer. Several batch sizes make one step with a pass for each."""

    def __init__(self, *batches: int, wrap: Callable[[Any], Any] = lambda model: model) -> None:
        with torch.device("cuda"):
            self.model = wrap(torch.nn.Sequential(*(
                torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(4))))
            self.inputs = [torch.randn(batch, 256, 1024) for batch in batches]
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)

    def step(self) -> None:
        for data in self.inputs:
            self.optimizer.zero_grad()
            torch.nn.functional.mse_loss(self.model(data), data).backward()
            self.optimizer.step()
            self.wait_for_previous_step()


class Distributed(Training):
    """One of two ranks on one GPU, which NCCL allows if each seems to be on a host of its own."""

    def __init__(self) -> None:
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo",
                          GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("nccl", init_method="file://" + os.environ["RENDEZVOUS"],
                                             rank=int(os.environ["RANK"]), world_size=2)
        self.on_host = torch.distributed.new_group(backend="gloo")
        super().__init__(32, wrap=torch.nn.parallel.DistributedDataParallel)

    def is_over(self, end: float) -> bool:
        verdict = torch.tensor([int(super().is_over(end))])
        torch.distributed.broadcast(verdict, 0, self.on_host)
        return bool(verdict)


class ResNet(Load):
    def __init__(self) -> None:
        with torch.device("cuda"):
            self.model = importlib.import_module("torchvision").models.resnet50()
            self.images = torch.randn(64, 3, 224, 224)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.images).square().mean().backward()
        self.optimizer.step()
        self.wait_for_previous_step()


class Products(Load):
    """Products of square matrices, on several streams and from several threads."""

    def __init__(self, size: int, count: int, streams: int = 1, threads: int = 1) -> None:
        self.matrix, self.count = torch.randn(size, size, device="cuda"), count
        self.streams = [torch.cuda.Stream() for _ in range(streams)]
        self.events: dict[Any, Any] = {}
        self.map: Any = concurrent.futures.ThreadPoolExecutor(threads).map if threads > 1 else map

    def multiply(self, stream: Any) -> None:
        with torch.cuda.stream(stream):
            for _ in range(self.count):
                self.matrix @ self.matrix
        earlier, self.events[stream] = self.events.get(stream), stream.record_event()
        if earlier:
            earlier.synchronize()

    def step(self) -> None:
        list(self.map(self.multiply, self.streams))


class Compiled(Load):
    """Inference in the CUDA graphs of torch.compile."""

    def __init__(self) -> None:
        with torch.device("cuda"):
            self.model = torch.compile(torch.nn.Sequential(*(
                layer for _ in range(8) for layer in (torch.nn.Linear(2048, 2048), torch.nn.GELU())
            )).requires_grad_(False), backend="cudagraphs")
            self.data = torch.randn(2048, 2048)

    def step(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            self.model(self.data)
        self.wait_for_previous_step()


class Tokens(Load):
    """GPT-2, which is bound by the host at small batch sizes."""
    LENGTH = 32  # then a new text begins, from one token, so that no step is a long prompt

    def __init__(self, batch: int) -> None:
        transformers = importlib.import_module("transformers")
        with torch.device("cuda"):
            self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval().requires_grad_(False)
        self.batch, self.number = batch, 0
        for _ in range(self.LENGTH):
            self.step()

    def step(self) -> None:
        if self.number % self.LENGTH == 0:
            self.cache = None
            self.tokens = torch.ones(self.batch, 1, dtype=torch.long, device="cuda")
        self.number += 1
        output = self.model(input_ids=self.tokens, past_key_values=self.cache, use_cache=True)
        self.cache = output.past_key_values
        self.tokens = output.logits[:, -1].argmax(-1, keepdim=True)
        self.tokens.tolist()  # waits for the token, as a server must before it can send it


class Server(Load):
    """In each period it replays a graph of about the given length a few times, and waits for each."""

    def __init__(self, seconds: float, period: float, in_a_row: int = 1) -> None:
        self.period, self.in_a_row = period, in_a_row
        self.matrix = torch.randn(1024, 1024, device="cuda")
        self.matrix @ self.matrix
        self.capture(100)
        self.capture(max(1, round(100 * seconds / min(self.latency() for _ in range(20)))))

    def capture(self, products: int) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for _ in range(products):
                self.matrix @ self.matrix

    def step(self) -> None:
        self.graph.replay()
        torch.cuda.synchronize()

    def latency(self) -> float:
        start = time.monotonic()
        self.step()
        return time.monotonic() - start

    def run(self, end: float) -> list[float]:
        """How long each replay took."""
        latencies: list[float] = []
        due = time.monotonic()
        while due < end:
            time.sleep(max(0, due - time.monotonic()))
            latencies.extend(self.latency() for _ in range(self.in_a_row))
            due = max(due + self.period, time.monotonic())
        return latencies


LOADS: dict[str, Callable[[], Load]] = {
    "training": lambda: Training(8),
    "training-x32": lambda: Training(32),
    "shapes": lambda: Training(5, 24, 9, 17, 6, 12),
    "ddp": Distributed,
    "resnet": ResNet,
    "long-products": lambda: Products(13824, 1),
    "12-streams": lambda: Products(2048, 4, streams=12),
    "4-threads": lambda: Products(2048, 8, streams=4, threads=4),
    "compiled": Compiled,
    "tokens": lambda: Tokens(1),
    "tokens-x64": lambda: Tokens(64),
    "tokens-x256": lambda: Tokens(256),
    "requests": lambda: Server(0.001, 0.02),
    "token-server": lambda: Server(0.005, 0.2, in_a_row=20),
}
