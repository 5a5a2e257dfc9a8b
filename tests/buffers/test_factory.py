import pytest
from pydantic import TypeAdapter, ValidationError

from rl.buffers.config import BufferConfig
from rl.buffers.factory import check_buffer
from rl.core.errors import UserError
from rl.run.config import RunConfig
from rl.run.trust.keys import demands
from tests.support.buffers import Simulation, buffer_of, dataset_of, group_of

EXAMPLE = "examples/my_buffer.py:RestSolved"


def plugin(folder, body):
    header = "from pydantic import BaseModel\nfrom rl import Buffer\nclass Mine(Buffer):\n"
    (folder / "mine.py").write_text(header + "".join(f"    {line}\n" for line in body.splitlines()))
    return f"{folder}/mine.py:Mine"


def test_the_example_rests_solved_problems():
    buffer = buffer_of(dataset_of(2), EXAMPLE, streak="1", revisit=0)
    buffer.update([group_of("p0", [1.0, 1.0])])
    assert {problem.id for problem in buffer.sample_problems(20)} == {"p1"}


def test_a_draw_ends_even_if_no_problem_has_a_chance(tmp_path):
    kind = plugin(tmp_path, "def chance(self, candidate): return candidate.problem.prompt == 'absent'")
    assert len(buffer_of(dataset_of(2), kind).sample_problems(1)) == 1


@pytest.mark.parametrize("name", ["picky", "guided"])
def test_an_entry_point_names_a_buffer_even_if_one_was_built_in_later(name, tmp_path, monkeypatch):
    plugin(tmp_path, "def judge(self, group): return 'unwanted'")
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text(f"[rl.buffers]\n{name} = mine:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert buffer_of(dataset_of(1), name).update([group_of("p0", [1.0])])[0].reason == "unwanted"
    config = RunConfig.model_validate({"model": {"name": "m"}, "orchestrator": {"buffer": {"type": name}}})
    assert name in config.user_code()
    assert [demand.value for demand in demands(config)] == [name]


def test_own_state_comes_back_with_its_types(tmp_path):
    kind = plugin(tmp_path, "class State(BaseModel):\n    best: dict[int, tuple[float, str]] = {}")
    one, other = buffer_of(dataset_of(1), kind), buffer_of(dataset_of(1), kind)
    one.state.best.update({3: (float("-inf"), "x"), 1: (0.1 + 0.2, "é")})
    one.save(tmp_path)
    other.load(tmp_path)
    assert list(other.state.best.items()) == list(one.state.best.items())
    changed = plugin(tmp_path, "class State(BaseModel):\n    best: int = 0")
    with pytest.raises(UserError, match=r"no longer fits Mine\.State \(best"):
        buffer_of(dataset_of(1), changed).load(tmp_path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def observe(self, group): self.seen = 1", "a resume would lose"),
        ("def chance(self, candidate): pass", "not a number from 0 to 1"),
        ("def judge(self, group): return True", "not a reason or None"),
        ("class State: pass", "subclass of pydantic"),
        ("class State(BaseModel):\n    n: int", "needs a default"),
        ("class Options(BaseModel):\n    max_age: int = 1", "already a key"),
    ],
)
def test_mistakes_in_a_users_class_are_named(body, message, tmp_path):
    with pytest.raises(UserError, match=message):
        Simulation(buffer_of(dataset_of(2), plugin(tmp_path, body))).run(1)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"type": "adaptiv"}, "Did you mean adaptive"),
        ({"type": "pathlib:Path"}, "not a subclass of rl.Buffer"),
        ({"type": EXAMPLE, "streek": 1}, "Did you mean streak"),
        ({"type": EXAMPLE, "streak": 0}, "--buffer.streak: Input should be greater"),
        ({"easy_border": 0.5}, "Extra inputs"),
        ({"type": "online-difficulty", "min_reward": 1}, "above max_reward"),
        ({"type": "difficulty-pool", "hard_border": 0.9}, "above easy_border"),
        ({"type": "difficulty-pool", "easy_fraction": 0.95}, "more than 1"),
    ],
)
def test_a_bad_table_is_refused_before_any_problem_is_read(table, message):
    with pytest.raises((UserError, ValidationError), match=message):
        check_buffer(TypeAdapter(BufferConfig).validate_python(table))


def test_a_resume_among_other_environments_points_to_skip_buffer(tmp_path):
    buffer_of(dataset_of(2)).save(tmp_path)
    buffer = buffer_of(dataset_of(2, environment=["a", "b"]), shares={"a": 1, "b": 1})
    with pytest.raises(UserError, match="skip-buffer"):
        buffer.load(tmp_path)
