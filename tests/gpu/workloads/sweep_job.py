"""One job of a sweep. It fills most of its quota, twice, and checks what it wrote."""
import time

import torch

BLOCK = 256 << 20
for _ in range(2):
    free, _ = torch.cuda.mem_get_info()
    blocks = [torch.full((BLOCK // 4,), number, dtype=torch.int32, device="cuda")
              for number in range(free // BLOCK - 2)]
    assert blocks and all(int(block[-1]) == number for number, block in enumerate(blocks))
    time.sleep(0.25)
    del blocks
    torch.cuda.empty_cache()
