"""Functions and tables given to `rl.train`. tests/test_notebook.py runs them in a real kernel."""

import functools
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict

import rl
from rl.cli.settings.resolve import resolve_settings
from rl.core import objects
from rl.data.tables import read_table
from rl.run.objects.packing import Packer

CELLS = """
import dataclasses, enum, functools, re, numpy as np
WORDS = {"a", "bb", "ccc", "dddd", ("x", frozenset("yz"))}
text = "unused, though an attribute has its name"
class Unit(enum.Enum):
    WORD = 1
@dataclasses.dataclass
class Scale:
    factor: float
    def __call__(self, value):
        return self.factor * value * Unit.WORD.value
@functools.cache
def depth(value):
    return 1 + depth(value[1:]) if value else 0
def make(target, table=np.arange(3), pattern=re.compile("a+")):
    scale = functools.partial(Scale(0.5))
    def reward(completion, bonus=0.25):
        known = [word for word in completion.text if word in WORDS and word not in {"p", "q", "r"}]
        return scale(depth(known) - target) + bonus + table[1] + bool(pattern)
    return reward
reward = make(7)
"""
DIGESTS = """
import json, sys
from rl.run.objects.pickling import object_digest
for source in json.load(sys.stdin):
    scope = {"__name__": "__main__"}
    exec(compile(source, f"cell-{id(scope)}", "exec"), scope)
    print(object_digest(scope["reward"]))
"""


def digests(sources, seed):
    environment = os.environ | {"PYTHONHASHSEED": str(seed)}
    command = [sys.executable, "-c", DIGESTS]
    return subprocess.check_output(command, input=json.dumps(sources), text=True, env=environment).split()


def test_a_digest_follows_what_a_function_does_and_not_the_kernel_that_it_is_in():
    same = [CELLS, "\n# A comment.\n" + CELLS.replace("unused", "still unused"), "import json\n" + CELLS]
    edits = [("make(7)", "make(8)"), ('"bb"', '"b"'), ("1 + depth", "2 + depth"), ("0.25", "0.5")]
    edits += [("Scale(0.5)", "Scale(1.5)"), ("factor * value", "factor + value"), ("arange(3)", "ones(3)")]
    edits += [('"a+"', '"b+"'), ("WORD = 1", "WORD = 2"), ('"q"', '"s"'), ("- target", "+ target")]
    found = digests([*same, *(CELLS.replace(*edit) for edit in edits)], seed=1)
    assert set(found[: len(same)]) == set(digests([CELLS], seed=2))
    assert len(set(found)) == 1 + len(edits)


def test_a_digest_follows_a_models_weights_and_an_imported_file(tmp_path, monkeypatch):
    import torch

    from rl.run.objects.pickling import object_digest

    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(2, 2, dtype=torch.bfloat16)

    first, second = model(0), model(0)
    assert object_digest(first) == object_digest(second) != object_digest(model(1))

    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for body in ("1", "1  # Unchanged.", "2"):
        (tmp_path / "my_graders.py").write_text(f"def grade(completion):\n    return {body}\n")
        module = __import__("my_graders")
        found.append([object_digest(module.grade), object_digest(module)])
    del sys.modules["my_graders"]
    assert found[0] == found[1] and set(found[1]).isdisjoint(found[2])


def test_a_cached_function_and_the_python_tool_arrive_as_working_copies(monkeypatch):
    python = rl.python_tool()

    @functools.cache
    def depth(count):
        return count and 1 + depth(count - 1)

    with Packer() as packer:
        spec = packer.replace(lambda: python(f"{depth(3)} * 2"), ("reward",))
        monkeypatch.setitem(objects.given_objects, spec, packer.objects[spec])
        assert (spec, objects.load_object(spec)(), depth.cache_info().misses) == ("<python>:reward", "6", 0)


ROWS = [
    {"prompt": "one", "answer": "007", "tests": ["a", "b"], "info": {"level": 1}},
    {"prompt": "two", "answer": 2.5, "tests": [], "info": {"kind": "x"}},
    {"prompt": "three", "answer": None, "tests": ["c"], "info": None},
]
PLAIN = [{"prompt": f"say {index}", "tests": [str(index)]} for index in range(5000)]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: ROWS, ROWS),
        (lambda: iter(ROWS), ROWS),
        (lambda: pd.DataFrame(ROWS), ROWS),
        (lambda: pd.DataFrame({"prompt": ["a", np.nan]}, index=[7, 9]), [{"prompt": "a"}, {"prompt": None}]),
        (lambda: pd.DataFrame(PLAIN[:2]).set_index("prompt"), PLAIN[:2]),
        (lambda: Dataset.from_list(PLAIN[:2]).to_pandas(), PLAIN[:2]),
        (lambda: pa.Table.from_pylist(PLAIN[:2]), PLAIN[:2]),
        (lambda: Dataset.from_list(PLAIN).select(range(4999, 0, -2)).with_format("numpy"), PLAIN[:0:-2]),
    ],
)
def test_a_table_reaches_the_run_with_its_values_as_they_were(make, expected, monkeypatch):
    with Packer() as packer:
        name, again = (packer.replace(make(), ("data",)) for _ in range(2))
        monkeypatch.setitem(objects.given_objects, name, packer.objects[name])
        assert repr(list(read_table(name))) == repr(expected)
        assert packer.objects[name].digest == packer.objects[again].digest


def test_an_agent_may_be_an_object_and_lambdas_are_told_apart():
    def ask(client): ...

    with Packer() as packer:
        agent = packer.replace(ask, ("agent",))
        rewards = packer.replace([lambda: 1, "exact", lambda: 2], ("reward",))
    flags = ["--model-name", "m", "--data", "d", "--agent", agent, "--reward", json.dumps(rewards)]
    assert resolve_settings(flags).config.user_code() == [
        "<python>:ask",
        "<python>:reward",
        "<python>:reward_2",
    ]


def test_what_cannot_reach_the_run_is_refused_with_its_cause():
    lock, rows = threading.Lock(), Dataset.from_list(PLAIN[:2])

    def ask():
        return lock

    for settings, cause in [
        ({"reward": lambda completion: ask()}, "reward cannot be sent .* because ask -> lock cannot"),
        ({"data": []}, "data has no rows"),
        ({"data": ["a prompt"]}, "data, row 1: 'a prompt' is not a dict"),
        ({"data": {"prompt": ["a"]}}, "data must be a Dataset, a data frame or a list"),
        ({"data": DatasetDict(train=rows, test=rows)}, "data has the splits train, test"),
        ({"data": rows.to_iterable_dataset()}, "data is a stream"),
        ({"data": rows.with_transform(dict)}, "data has a transform"),
        ({"data": pd.DataFrame([[1, 2]], columns=["a", "a"])}, "two columns called 'a'"),
        ({"orchestrator": {"environment": {"id": "e.py", "args": {"tool": len}}}}, "tool takes no function"),
    ]:
        with pytest.raises(rl.UserError, match=cause):
            rl.train(model_name="m", **settings)
