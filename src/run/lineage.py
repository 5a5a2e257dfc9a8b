"""Where a model's weights came from, stage by stage. It travels in the model's folder."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

_FILE = "lineage.json"


class Stage(BaseModel):
    run_id: str
    started_from: str
    pin: str
    algorithm: str
    environments: list[str]
    step: int
    eval_reward: float | None = None
    dtype: str = "float32"
    """What the trainer computed in."""


def read_lineage(model_folder: Path) -> list[Stage]:
    """Oldest first. Empty for a model that `rl` did not write."""
    with suppress(OSError, ValueError):
        return TypeAdapter(list[Stage]).validate_json((model_folder / _FILE).read_bytes())
    return []


def write_lineage(model_folder: Path, stages: Sequence[Stage]) -> None:
    model_folder.mkdir(exist_ok=True)
    (model_folder / _FILE).write_bytes(TypeAdapter(list[Stage]).dump_json(list(stages), indent=1))


def write_model_card(model_folder: Path, stages: Sequence[Stage]) -> None:
    write_lineage(model_folder, stages)
    first = stages[0]
    base = "" if first.pin.startswith("sha256:") else f"base_model: {first.started_from}\n"
    lines = [
        f"---\nlibrary_name: transformers\n{base}tags: [reinforcement-learning]\n---\n",
        f"# {_code(first.started_from)}, trained with `rl`\n",
        "| Stage | Started from | Pinned to | Algorithm | Environments | Steps | Held-out reward |",
        "|---|---|---|---|---|---|---|",
    ]
    for number, stage in enumerate(stages, 1):
        reward = "not measured" if stage.eval_reward is None else f"{stage.eval_reward:.3f}"
        names = [
            _code(stage.started_from),
            _code(stage.pin),
            _code(stage.algorithm),
            _code(", ".join(stage.environments)),
        ]
        lines.append(f"| {' | '.join([str(number), *names, str(stage.step), reward])} |")
    (model_folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _code(text: str) -> str:
    """A code span that nothing in `text` can end."""
    return "`" + " ".join(text.replace("`", "'").replace("|", "\\|").split()) + "`"
