"""The reference leaves out nothing that `rl` exports, and the comparison with others names real settings."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import rl
from rl.cli.settings.schema import all_keys
from rl.run.config import RunConfig

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = dict(
    re.findall(r"^### `(\w+)`\n(.*?)(?=^##|\Z)", (DOCS / "reference.md").read_text(), re.S | re.M)
)


def words_of(exported):
    """Its public members and their parameters, but for those of a base that has a section of its own."""
    if not isinstance(exported, type):
        return set(inspect.signature(exported).parameters)
    words = (
        {each.name for each in dataclasses.fields(exported)} if dataclasses.is_dataclass(exported) else set()
    )
    bases = [each for each in exported.__mro__[1:] if each in (getattr(rl, each.__name__, None), Exception)]
    for name, member in inspect.getmembers(exported):
        if not name.startswith("_") and not any(hasattr(base, name) for base in bases):
            words |= {name, *(words_of(member) if inspect.isroutine(member) else ())}
    return words - {"self"}


def test_the_reference_has_a_section_for_each_exported_name_and_no_other():
    assert sorted(SECTIONS) == sorted(rl.__all__)


@pytest.mark.parametrize("name", rl.__all__)
def test_a_section_names_every_field_method_and_parameter(name):
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", SECTIONS[name], re.S))))
    assert words_of(getattr(rl, name)) - named == set(), f"Add these under {name} in docs/reference.md."


def test_the_settings_that_are_set_beside_trls_exist_on_both_sides():
    from trl import GRPOConfig

    table = (DOCS / "coming-from.md").read_text().partition("| Ours | TRL |")[2].partition("\n\n")[0]
    rows = [line.split(" | ") for line in table.splitlines()[2:]]
    ours = {name for row in rows for name in re.findall(r"`([\w.]+)`", row[0])}
    trls = {name for row in rows if "trainer's" not in row[1] for name in re.findall(r"`(\w+)`", row[1])}
    assert len(rows) > 20
    assert ours - {".".join(key) for key in all_keys(RunConfig)} == set()
    assert trls - {each.name for each in dataclasses.fields(GRPOConfig)} == set()
