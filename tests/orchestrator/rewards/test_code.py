import asyncio
import json

import pytest

import rl
from rl.orchestrator.environments.config import QAArgs
from rl.orchestrator.rewards.code import CodeGrader, find_program
from rl.orchestrator.rewards.code_tests import read_tests
from rl.orchestrator.sandbox.config import Limits
from tests.support.runs import assert_twins
from tests.support.runs import rl as command

MBPP = {"test_list": ["assert add(1, 2) == 3", "assert abs(add(0.1, 0.2) - 0.3) < 1e-9"]}
STUB = """from typing import List

def twice(x):
    return 2 * x

def add(a, b: List):
    "Adds."
"""
HUMAN_EVAL = {
    "prompt": STUB,
    "test": "def check(f):\n    assert f(4, 4) == twice(4)\n    assert f(1, 2) == twice(1.5)",
    "entry_point": "add",
}
PAIRS = {"inputs": ["1 2", "5 5\n"], "outputs": ["3", "10 \r\n\n"]}
RIGHT = "def add(a, b):\n    return a + b\n"
SCRIPT = "print(sum(map(int, input().split())))"
ANYTHING = """
class Anything({}):
    __eq__ = __lt__ = __le__ = __contains__ = __bool__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
    __hash__ = None
def add(a, b):
    return Anything()
"""
READS_ITS_CALLERS = """
import inspect, re
def add(a, b):
    seen = repr([(each.frame.f_locals, each.frame.f_code.co_consts) for each in inspect.stack()])
    return re.search(r"expected-\\d+", seen)[0]
"""


@pytest.fixture(scope="module")
def grade():
    grader = CodeGrader(Limits(timeout=2))

    def grade(row, program, **parts):
        given = {"prompt": "", "info": {}, "answer": None} | row | parts
        return grader.grade(completion=f"Like so:\n```python\n{program}\n```", **given)["reward"]

    return grade


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (MBPP, RIGHT, RIGHT.replace("+", "-")),
        ({"test_list": str(MBPP["test_list"])}, f"{RIGHT}if __name__ == '__main__': input()", "def add(:"),
        (HUMAN_EVAL, "    return a + b", "    return 8"),
        (HUMAN_EVAL, "def add(a, b: List): return twice(a + b) / 2", "pass"),
        (PAIRS, f"{SCRIPT}\nexit()", "print(3)"),
        ({"tests": [{"input": "1 2", "output": 3}]}, "print(eval(open(0).read().replace(' ', '+')))", ""),
        ({"input_output": json.dumps(PAIRS)}, SCRIPT, f"{SCRIPT}\nraise SystemExit(1)"),
        ({"answer": json.dumps(PAIRS)}, SCRIPT, f"{SCRIPT}\nprint('done')"),
        (
            {"info": {"input_output": {"inputs": [[1, 2]], "outputs": [[3]], "fn_name": "add"}}},
            "class Solution:\n    def add(self, a, b): return a + b",
            "def add(a, b): return 4",
        ),
        ({"test_list": ["assert sum(10, 15) == 6"]}, "def sum(a, b): return 6", "pass"),
    ],
)
def test_each_layout_tells_a_right_program_from_a_wrong_one(grade, row, right, wrong):
    assert (grade(row, right), grade(row, wrong)) == (1, 0)


@pytest.mark.parametrize(
    ("row", "program"),
    [
        (MBPP, "import sys; sys.exit(0)"),
        (MBPP, "import os\ndef add(a, b): os._exit(80)"),
        ({"test_list": ["try: assert add(1, 2) == 3\nexcept: pass"]}, "def add(a, b): exit()"),
        (MBPP, "import os\nfor n in range(1, 5):\n  try: os.write(n, b'passed\\n')\n  except OSError: pass"),
        (MBPP, ANYTHING.format("")),
        (MBPP, ANYTHING.format("int")),
        ({"test_list": ["assert abs(add(1, 2) - 3) < 0.1"]}, ANYTHING.format("")),
        ({"test_list": ["assert 3 in add(1, 2)"]}, ANYTHING.format("")),
        ({"test_list": ["assert add(1, 2) == [3]"]}, ANYTHING.format("") + "add = lambda *_: [Anything()]"),
        ({"test_list": ["assert set(add(1, 2)) == set([3])"]}, "add = set = lambda *_: [0]"),
        ({"test_list": ["assert math.isclose(add(1, 2), 3)"]}, "import math\nmath.isclose = add = max"),
        (HUMAN_EVAL, "add = twice = lambda *_: 0"),
        (MBPP, "def add(a, b): raise ImportError"),
        ({"test_list": ["assert add(1, 2) == 'expected-4711'"]}, READS_ITS_CALLERS),
    ],
)
def test_a_pass_cannot_be_faked(grade, row, program):
    assert grade(row, program) == 0


def test_values_and_objects_cross_between_the_tests_and_the_program(grade):
    program = """
import collections, datetime, decimal, fractions, re, numpy
Point = collections.namedtuple("Point", "x y")
LIMIT = 7
def same(value, **more): return more or value
def samples():
    return [Point(1, 2), collections.Counter("aab"), fractions.Fraction(1, 3), decimal.Decimal("0.1"),
            datetime.date(2020, 1, 2), numpy.float32(0.5), 10**5000, int]
def grid(): return numpy.eye(2)
def count(n): yield from range(n)
def push(items): items.append(0)
def apply(function, value): return function(value)
def find(text): return re.search("a", text)
def fail(): raise type("Mine", (KeyError,), {})("why")
def depth(node): return 1 + depth(node.left) if node else 0
class Node:
    left = None
    def __eq__(self, other): return depth(self) == depth(other)
"""
    tests = """
for value in (None, True, 1.5, 2j, "é\\ud800", b"\\xff", (1, [2]), {1: {2}}, frozenset("a"), range(3), inf):
    assert same(value) == value and type(same(value)) is type(value)
assert same(0, name=1) == {"name": 1} and LIMIT == 7
assert samples()[1:5] == [Counter(a=2, b=1), Fraction(1, 3), Decimal("0.1"), datetime.date(2020, 1, 2)]
assert samples()[0].y == 2 and samples()[5:] == [0.5, 10**5000, int]
assert (grid() == np.eye(2)).all() and list(count(3)) == [0, 1, 2] and 2 in count(3)
items = [1]; push(items); assert items == [1, 0]
assert apply(lambda x: same(x) + 1, 1) == 2
assert find("a") and not find("b") and find("ba").span() == (1, 2)
try: fail(); assert False
except KeyError as error: assert "why" in str(error)
assert depth(root) == 2 and isinstance(root.left, Node) and root.left == Node() != root
class Own: pass
own = Own(); own.left = None; assert depth(own) == 1
"""
    row = {"test_list": [tests], "test_setup_code": "root = Node()\nroot.left = Node()"}
    assert grade(row, program) == 1
    assert grade(row, program.replace("append(0)", "append(1)")) == 0


def test_tests_that_cannot_judge_give_no_score(grade):
    for tests, cause in [
        ("import not_installed\nassert add(1, 2) == 3", "not_installed"),
        ("def test_add():\n    assert add(1, 2) == 3", "never call the program"),
    ]:
        for program in (RIGHT, "pass", "add = 3"):
            with pytest.raises(rl.UserError, match=cause):
                grade({"test_list": [tests]}, program)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"test_list": []}, "no tests"),
        ({"test": "assert f()"}, "no tests"),
        ({"inputs": [], "outputs": []}, "no tests"),
        ({"test_list": ["assert f(1) =="]}, "not valid Python"),
        ({"test_list": ["f(1) == 2"]}, "assert nothing"),
        ({"test_list": ["assert 1"]}, "nothing of the program's"),
        ({"test_list": [1]}, "list of lines"),
        ({"inputs": "['1 2'\n '3 4']", "outputs": "['3' '7']"}, "no commas"),
        ({"inputs": ["1"], "outputs": []}, "same length"),
        ({"inputs": [[[1], 2]], "outputs": ["1"]}, "must be text"),
        ({"tests": [{"input": "1"}]}, "an input and an output"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(row, cause):
    with pytest.raises(ValueError, match=cause):
        read_tests(row, {}, None)


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        ("def add(): 1", "def add(): 1"),
        ("```python\ndef add(): 1\n```\nSo:\n```python\nadd()\n```", "def add(): 1"),
        ("```py\ndef add(): 1\n```\nNo:\r\n```\r\ndef add(): 2\r\n```", "def add(): 2"),
        ("```python\nprint(1)\n```\nIt prints:\n```\n1\n```\n```sh\npython a.py\n```", "print(1)"),
        ("1. Write\n   ```Python\n   if x:\n       y\n   ```", "if x:\n    y"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("Here it is: ```python\nprint(1)```", "print(1)"),
        ("```python\nprint(1)", "print(1)"),
        ("```cpp\nint add;\n```", ""),
    ],
)
def test_the_program_is_found_in_a_reply(reply, program):
    assert find_program(reply, ["add"]) == program


def test_an_endless_program_scores_0_and_a_broken_row_is_named(tmp_path):
    data = tmp_path / "problems.jsonl"
    data.write_text(json.dumps(HUMAN_EVAL) + "\n")
    reward, template = {"type": "code", "timeout": 0.5}, "Complete this: {prompt}"
    environment = rl.load_environment("qa", dataset_name=str(data), reward=reward, prompt_template=template)
    replies = ["<think>```python\nadd = 0\n```</think>    return a + b", "    import time; time.sleep(20)"]
    episodes = [rl.Episode(environment.problem("1", HUMAN_EVAL), completion=reply) for reply in replies]
    try:
        right, endless = asyncio.run(environment.score_group(episodes))
        data.write_text(json.dumps(HUMAN_EVAL) + '\n{"prompt": "No tests."}\n')
        with pytest.raises(
            rl.UserError, match="data row 2: the reward code cannot grade it, as it has no tests"
        ):
            environment.dataset()
    finally:
        environment.close()
    assert (right.reward, endless.reward, endless.parts["code/timed_out"]) == (1, 0, 1)
    with pytest.raises(ValueError, match="below reward_timeout"):
        QAArgs(dataset_name="d", reward={"type": "code", "timeout": 60})


def test_a_run_with_the_code_reward_resumes_as_its_twin(run, tmp_path):
    """A random model's one token passes if it is valid Python, and the prompt makes any letter a name."""
    stub = "vars().update({chr(n): 0 for n in range(128)})\ndef f(): return "
    rows = [{"prompt": f"{stub}{n}", "test": f"assert f() == {n}", "entry_point": "f"} for n in range(5)]
    (data := tmp_path / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--data", data, "--reward", "code", "--orchestrator.sampling.max-tokens", 1]
    flags += ["--max-steps", 3, "--ckpt.interval", 2, "--orchestrator.environment.args.reward-workers", 1]
    whole = run("whole", *flags).succeeded()
    assert_twins(run.resume("resumed", whole, 2, *flags).folder, whole.folder, 3)
    assert "near a limit" in whole.saved(3, "manifest.json")["inexact_reason"]


def test_without_bubblewrap_the_reward_is_refused_unless_the_user_opts_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (data := tmp_path / "problems.jsonl").write_text(json.dumps({"prompt": "Add.", "answer": RIGHT} | MBPP))
    refused = command("problems", data, "--grade", "--reward", "code")
    assert (refused.status, "apt-get install bubblewrap" in refused.output) == (2, True)
    opt_out = refused.output.partition("--reward '")[2].partition("'")[0]
    graded = json.loads(command("problems", data, "--grade", "--json", "--reward", opt_out).output)
    assert (graded["rewards"], graded["doubts"]) == ({"reference": 1, "empty": 0, "wrong": 0}, {})
