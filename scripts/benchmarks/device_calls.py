"""The calls that a GPU gets in a decoding pass of 32 sequences, counted on the meta device without one."""

import torch
from benchmarks._figures import meets

from tests.support.dry_passes import MODELS, build, captured_calls, decoding

NODES = decoding(range(100, 3300, 100))


def main() -> bool:
    print(
        "  A call is a Triton kernel, or an operator of torch that is not a view. One graph holds them all."
    )
    most = 0.0
    for name, (_, layers, *_) in MODELS.items():
        for rank in (0, 16):
            whole, shallow = count(name, layers, rank), count(name, 2, rank)
            each = (whole - shallow) / (layers - 2)
            print(f"  {name}{' with LoRA' if rank else ''}: {each:g} a layer, {whole} in all.")
            most = max(most, each)
    return meets("The most calls a layer", [most], at_most=39)


def count(name: str, layers: int, rank: int) -> int:
    return len(captured_calls(build(name, torch.bfloat16, layers, rank), NODES))
