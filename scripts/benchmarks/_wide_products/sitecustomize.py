"""On PYTHONPATH, this gives bfloat16 matrix products float32's speed on a CPU without the instructions.

Like those instructions, it takes bfloat16 factors, sums in float32 and rounds the result once.
"""

import warnings
from functools import partial

import torch


def product(kernel, *factors, **scales):
    dtype = factors[0].dtype
    wide = [each.float() if dtype == torch.bfloat16 else each for each in factors]
    return kernel(*wide, **scales, out=wide[0].new_empty(0)).to(dtype)


library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    for name in ("mm", "addmm", "bmm"):
        library.impl(name, partial(product, getattr(torch.ops.aten, name).out), "CPU")
