"""From a sweep's command to its runs, which must be comparable."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path

from ...core.errors import UserError
from ...orchestrator.environments.config import QAConfig
from ...orchestrator.environments.graders import run_fingerprint
from ...run.config import RunConfig
from ...run.dump import saved_table
from ..settings.layers import Layer, get, without
from ..settings.resolve import Layers, merge_layers, read_layers, resolve_layers
from ..settings.schema import Table
from ..stages.settings import about, as_written, listed_stages, problem_sources, read_plan

_MOST_RUNS = 1000
_LONGEST_NAME = 120
_NOT_VARIED = {"seed": "Use --seeds", "output_dir": "Each run gets a folder in --output-dir"}


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    setting: str
    seed: int
    folder: Path
    layers: Layers

    def __str__(self) -> str:
        return f"{self.setting}, seed {self.seed}"


@dataclass(frozen=True)
class Grid:
    folder: Path
    base: Table
    """The settings that all runs share."""
    trials: Sequence[Trial]
    """Seed by seed, so that the settings can be compared long before the sweep ends."""

    @property
    def settings(self) -> list[str]:
        return list(dict.fromkeys(trial.setting for trial in self.trials))


def read_grid(args: Sequence[str], vary: Sequence[str], seeds: int, folder: Path) -> Grid:
    axes = [_axis(text) for text in vary]
    if (count := seeds * math.prod(map(len, axes))) > _MOST_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep takes at most {_MOST_RUNS:,}.")
    base = merge_layers(read_layers(args))
    if isinstance(get(base, ("ckpt", "resume_step")), int):
        raise UserError("A sweep resumes each run from its latest step, so leave out --ckpt.resume-step.")
    ckpt = {"resume_step": "auto"} | ({} if isinstance(base.get("ckpt"), dict) else {"keep": 1})

    def layers_of(flags: Sequence[str], **settings: object) -> Layers:
        given = read_layers([*args, *(f"--{flag}" for flag in flags)])
        return Layers(given.files, [*given.overrides, Layer("rl sweep", {"ckpt": ckpt, **settings})])

    points = {" ".join(flags) or "base": flags for flags in product(*axes)}
    configs = {}
    for setting, flags in points.items():
        with about(setting):
            configs[setting] = _configs(layers_of(flags, output_dir=str(folder)))
    _require_comparable(configs)
    first = next(iter(configs.values()))[0].seed
    trials = []
    for seed, (setting, flags) in product(range(first, first + seeds), points.items()):
        place = folder / _folder_name(flags) / f"seed_{seed}"
        trials.append(Trial(setting, seed, place, layers_of(flags, seed=seed, output_dir=str(place))))
    return Grid(folder, as_written(without(base, [("output_dir",), ("ckpt",)])), trials)


def _axis(text: str) -> list[str]:
    """`KEY=A,B` as `KEY=A` and `KEY=B`."""
    key, _, listed = text.removeprefix("--").partition("=")
    values = [value.strip() for value in listed.split(",")]
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(listed), list):
            values = [item if isinstance(item, str) else json.dumps(item) for item in items]
    if not (key and values and all(values)):
        raise UserError(f"--vary {text}: give a key and its values, such as trainer.optim.lr=1e-5,3e-5.")
    if len(set(values)) < len(values):
        raise UserError(f"--vary {text} has a value twice.")
    if advice := _NOT_VARIED.get(
        key.replace("-", "_").removeprefix("orchestrator.").removeprefix("trainer.")
    ):
        raise UserError(f"--vary cannot change {key}. {advice}.")
    return [f"{key}={value}" for value in values]


def _configs(layers: Layers) -> list[RunConfig]:
    """Of a run, or of each stage of a plan."""
    if listed_stages(layers) is None:
        return [resolve_layers(layers).config]
    return [stage.config for stage in read_plan(layers).stages]


def _require_comparable(configs: dict[str, list[RunConfig]]) -> None:
    if any(each[-1].orchestrator.eval is None for each in configs.values()):
        raise UserError("A sweep compares its runs on held-out problems. Add --eval.holdout 0.1, or [eval].")
    (first, measure), *others = ((setting, _measure(each[-1])) for setting, each in configs.items())
    for setting, other in others:
        if differing := [name for name in measure if measure[name] != other[name]]:
            raise UserError(f"{first} and {setting} could not be compared: their {differing[0]} differ.")
    tables = {setting: [saved_table(config) for config in each] for setting, each in configs.items()}
    for one, other_setting in combinations(tables, 2):
        if tables[one] == tables[other_setting]:
            raise UserError(
                f"{one} and {other_setting} are the same run. Is that key set again, by a later --vary or "
                "by every stage?"
            )


def _measure(config: RunConfig) -> dict[str, object]:
    """What a held-out reward depends on, besides the model and how it is prompted and sampled."""
    settings = config.orchestrator
    assert settings.eval is not None
    problems: list[object] = [settings.eval.holdout, settings.eval.num_examples]
    for each, source in zip(settings.environments, problem_sources(config), strict=True):
        own = {name: value for name, value in dict(each.args).items() if name.startswith("eval_")}
        is_apart = isinstance(each, QAConfig) and own["eval_dataset_name"] and not settings.eval.holdout
        problems.append(own if is_apart else (own, source))
    return {"held-out problems": problems, "graders": run_fingerprint(settings.environments)}


def _folder_name(flags: Sequence[str]) -> str:
    name = ",".join(flags) or "base"
    plain = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
