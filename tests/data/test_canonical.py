import json
import random

import pyarrow as pa
import pytest

from rl.data.canonical import canonical_column

SCALARS = [
    ["2020-01-01", "2020-01-01T00:00:00"],
    ["", "é\n\x00", "2020-01-01", "007"],
    [0, -3, 7, 2**62],
    [0, 1.0, 0.1 + 0.2, 1e-4, 1e-5, 1e-7, 9999999999.5, -0.0, float("nan")],
    [0.5, 10**10, 1e10, 2**70, float("inf")],
    [True, False],
]


def random_shape(rng, depth):
    """A function that makes values of one shape, with gaps."""
    kind = rng.choice(["scalar", "list", "table"]) if depth else "scalar"
    scalars = rng.choice(SCALARS)
    parts = {key: random_shape(rng, depth - 1) for key in "bac"} if kind != "scalar" else {}

    def make():
        if rng.random() < 0.15:
            return None
        if kind == "list":
            return [parts["a"]() for _ in range(rng.randrange(3))]
        if kind == "table":
            return {key: part() for key, part in parts.items() if rng.random() < 0.7}
        return rng.choice(scalars)

    return make


def spell(values):
    return canonical_column(pa.chunked_array([pa.array(map(json.dumps, values), pa.json_())])).to_pylist()


@pytest.mark.parametrize("seed", range(3))
def test_a_json_value_is_spelled_the_same_whatever_its_neighbours(seed):
    rng = random.Random(seed)
    for _ in range(80):
        make = random_shape(rng, 3)
        values = [make() for _ in range(rng.randrange(1, 6))]
        # No Arrow type holds these two neighbours, so with them each value is parsed on its own.
        assert spell(values) == spell([*values, "text", ["list"]])[:-2]
