"""One of two NCCL ranks on one GPU, which NCCL allows if each seems to be on a host of its own."""
import os

from protocol import serve, told_to_stop


class Rank:
    def init(self, rank, rendezvous):
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
        import torch
        import torch.distributed
        self.torch, self.rank, self.rounds = torch, rank, 0
        self.values = torch.zeros(1 << 16).cuda()
        torch.distributed.init_process_group("nccl", init_method=f"file://{rendezvous}", rank=rank,
                                             world_size=2)
        self.reduce()  # the communicator is made on first use

    def reduce(self, wants_to_stop=False):
        """The first element carries the wish to stop, so that both ranks stop in the same round."""
        self.rounds += 1
        factor = self.rounds % 1000 + 1
        self.values.fill_((self.rank + 1) * factor)
        self.values[:1].fill_(int(wants_to_stop))
        self.torch.distributed.all_reduce(self.values)
        sums = self.values.cpu()
        if not (sums[1:] == 3 * factor).all():
            raise ArithmeticError(f"round {self.rounds} gave {sums[1:].unique()}, not {3 * factor}")
        return {"rounds": self.rounds, "stops": bool(sums[0])}

    def reduce_on(self):
        while not self.reduce(told_to_stop())["stops"]:
            pass
        return {"rounds": self.rounds}


if __name__ == "__main__":
    serve(Rank())
