"""In the run: whether the objects that its config names are those that it was given."""

from collections.abc import Iterator
from typing import Any

from ...core.errors import UserError
from ...core.objects import given_objects, names_object
from ..config import RunConfig
from ..dump import saved_table


def named_objects(config: RunConfig) -> dict[str, str]:
    """The keys that hold the name of an object, with that name."""

    def visit(value: Any, key: str) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict | list):
            for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from visit(inner, f"{key}.{name}".lstrip("."))
        elif names_object(value):
            yield key, value

    return dict(visit(saved_table(config), ""))


def check_objects(config: RunConfig, *, is_resume: bool) -> None:
    named = named_objects(config)
    if missing := "".join(f"\n  {key} = {spec}" for key, spec in named.items() if spec not in given_objects):
        resume = f'output_dir="{config.output_dir}" and ckpt={{"resume_step": "latest"}}'
        raise UserError(
            f"These settings were objects in Python, which a run does not store:{missing}\n"
            "Call rl.train with them again, or name files in their place."
            + f" To resume, add {resume} to that call."
            * is_resume
        )
    for key, spec in named.items():
        if spec not in config.user_code() and not key.endswith(("dataset_name", "offline.data")):
            raise UserError(f"{key} takes no function or class, but only a value that a config can hold.")
