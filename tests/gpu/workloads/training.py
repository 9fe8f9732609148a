"""Deterministic training, with forked DataLoader workers, pinned memory and a CUDA graph.

It writes the bits of each step's loss to the file that the argument names, one line a step.
"""
import os
import sys

from protocol import serve, told_to_stop

FEATURES, WIDTH, BATCH = 256, 2048, 256
# The workers are forked anew for each epoch, so some suspends fall on a fork.
BATCHES_PER_EPOCH = 100


class Training:
    def init(self):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        import torch
        self.torch, nn = torch, torch.nn
        torch.use_deterministic_algorithms(True)
        torch.manual_seed(1)
        inputs = torch.randn(BATCHES_PER_EPOCH * BATCH, FEATURES)
        self.loader = torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(inputs, inputs.roll(1, 1).tanh()), batch_size=BATCH, shuffle=True,
            num_workers=2, pin_memory=True, multiprocessing_context="fork",
            generator=torch.Generator().manual_seed(2))
        self.model = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.GELU(), nn.Dropout(0.1),
                                   nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(),
                                   nn.Linear(WIDTH, FEATURES)).cuda()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.inputs, self.targets = (torch.ones(BATCH, FEATURES).cuda() for _ in range(2))
        self.loss = torch.zeros(()).cuda()
        self.capture()
        self.steps, self.losses = 0, self.train()
        self.file = open(sys.argv[1], "w", buffering=1)

    def learn(self):
        self.optimizer.zero_grad(set_to_none=False)
        loss = self.torch.nn.functional.mse_loss(self.model(self.inputs), self.targets)
        loss.backward()
        self.optimizer.step()
        self.loss.copy_(loss.detach())

    def capture(self):
        cuda = self.torch.cuda
        stream, self.graph = cuda.Stream(), cuda.CUDAGraph()
        cuda.synchronize()
        with cuda.stream(stream):
            for _ in range(3):
                self.learn()
        cuda.synchronize()
        with cuda.graph(self.graph, stream=stream):
            self.learn()
        cuda.synchronize()

    def train(self):
        while True:
            for inputs, targets in self.loader:
                inputs = inputs.cuda(non_blocking=True)
                self.inputs.copy_(inputs + 0.01 * self.torch.randn_like(inputs))
                self.targets.copy_(targets, non_blocking=True)
                self.graph.replay()
                yield self.loss.item()

    def step(self):
        self.file.write(next(self.losses).hex() + "\n")
        self.steps += 1

    def train_to(self, steps):
        while self.steps < steps:
            self.step()

    def train_on(self):
        while not told_to_stop():
            self.step()
        return {"steps": self.steps}

    def end_workers(self):
        self.losses.close()


if __name__ == "__main__":
    serve(Training())
