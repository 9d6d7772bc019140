"""Benchmark worker that times PyTorch's fused attention, forward and backward."""

import json
import sys
import time

import torch


def main(rows: int, length: int, heads: int, kv_heads: int, head_size: int, dtype: str) -> None:
    q, k, v, doutput = (
        torch.randn(rows, n, length, head_size, dtype=getattr(torch, dtype), requires_grad=True)
        for n in (heads, kv_heads, kv_heads, heads)
    )

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            output = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            )
            torch.autograd.grad(output, (q, k, v), doutput)
        return time.perf_counter() - start

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        print("RESULT", json.dumps({"seconds": run(1)}), flush=True)
        for line in sys.stdin:
            print("RESULT", json.dumps({"seconds": run(int(line))}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
