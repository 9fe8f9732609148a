"""An NCCL rank. NCCL allows several on one GPU if each seems to be on a host of its own."""
import os

from protocol import serve, told_to_stop


class Rank:
    def init(self, rank, ranks, rendezvous):
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
        import torch
        import torch.distributed
        self.torch, self.rank, self.ranks, self.rounds = torch, rank, ranks, 0
        self.values = torch.zeros(1 << 16).cuda()
        torch.distributed.init_process_group("nccl", init_method=f"file://{rendezvous}", rank=rank,
                                             world_size=ranks)
        self.reduce()  # the communicator is made on first use

    def reduce(self, wants_to_stop=False):
        """The first element carries the wish to stop, so that both ranks stop in the same round."""
        self.rounds += 1
        factor = self.rounds % 1000 + 1
        self.values.fill_((self.rank + 1) * factor)
        self.values[:1].fill_(int(wants_to_stop))
        self.torch.distributed.all_reduce(self.values)
        sums, expected = self.values.cpu(), sum(range(self.ranks + 1)) * factor
        if not (sums[1:] == expected).all():
            raise ArithmeticError(f"round {self.rounds} gave {sums[1:].unique()}, not {expected}")
        return {"rounds": self.rounds, "stops": bool(sums[0])}

    def reduce_on(self):
        while not self.reduce(told_to_stop())["stops"]:
            pass
        return {"rounds": self.rounds}


if __name__ == "__main__":
    serve(Rank())
