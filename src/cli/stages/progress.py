"""How far the plan in a folder has come, and whether these settings can go on from there."""

from dataclasses import dataclass, field
from pathlib import Path

from ...core.errors import UserError
from ...orchestrator.checkpoint.config import RESUME_KEYS
from ...orchestrator.checkpoint.store import STAGES, stage_folders, store_at
from ...run.folder import RUN_ENTRIES
from ...run.lineage import read_lineage
from ...run.resume.sources import texts
from ...run.trust.gate import Gate
from ..settings.layers import Layer, get, has, leaves, read_layer, without
from ..settings.resolve import Layers, merge_layers
from ..settings.resume import RunLocation
from ..settings.schema import Key, Table
from .settings import FILTER_KEYS, PlannedStage, StagePlan, about, as_written, listed_stages, read_plan


@dataclass(frozen=True)
class Progress:
    begun: int = 0
    """How many stages have a checkpoint."""
    finished: int = 0
    resume: Table = field(default_factory=dict)
    """The `[ckpt]` keys for the first stage that is not finished."""

    def resume_of(self, stage: PlannedStage) -> Table:
        return self.resume if stage.number == self.finished + 1 else {}


def find_plan(layers: Layers, *, trust_code: bool) -> Layers | None:
    """The settings of a plan, or None for a single run. A resume without files takes the saved plan."""
    if listed_stages(layers) is not None:
        return layers
    try:
        where = RunLocation.of(layers)
    except UserError:
        return None
    if where.ckpt is None or where.ckpt.resume_step is None or not stage_folders(where.folder):
        return None
    if layers.files:
        raise UserError(
            f"{where.folder} holds a plan of stages, and these settings have no [[stages]]. Resume it with "
            "the plan's file, or give another --output-dir."
        )
    gate = Gate.open(where.folder, trust_code=trust_code)
    saved = read_layer(where.folder / "config.toml")
    here = Layer("--output-dir", {"output_dir": str(where.folder)})
    found = Layers([saved], [*layers.overrides, here])
    given, store = merge_layers(Layers([], found.overrides)), store_at(where.folder)
    latest = store.path(store.steps()[-1]) if store.steps() else where.folder
    if listed_stages(found) is None:
        raise UserError(f"{saved.source} has no [[stages]]. Resume the plan with its own file.")
    for stage in read_plan(found).stages:
        # A stage wins over a flag, so a flag vouches only for what the stage leaves alone.
        own = without(given, [_replaced(given, key) for key, _ in leaves(stage.own)])
        with about(f"Stage {stage.number}"):
            gate.admit(latest, stage.config, own)
    return found


def read_progress(plan: StagePlan, *, trust_code: bool) -> Progress:
    ckpt = plan.ckpt
    resume = ckpt.model_dump(mode="json", include=set(RESUME_KEYS), exclude_defaults=True)
    folders = stage_folders(plan.folder) if ckpt.resume_step is not None else []
    if ckpt.resume_step is not None:
        Gate.open(plan.folder, trust_code=trust_code)
        if not folders and store_at(plan.folder).steps():
            raise UserError(
                f"{plan.folder} holds a single run, which a plan cannot resume. Give another --output-dir. "
                f"To start from that run's weights, add --model-name {plan.folder / 'model'}."
            )
    begun = max((number for number, each in enumerate(folders, 1) if store_at(each).steps()), default=0)
    if not begun:
        if ckpt.resume_step not in (None, "auto"):
            raise UserError(
                f"There is no checkpoint in {plan.folder}. Check --output-dir, or use --ckpt.resume-step "
                "auto to start afresh when there is none."
            )
        _refuse_inputs_in_the_way(plan)
        return Progress(resume=resume if ckpt.resume_from else {})
    if begun > len(plan.stages):
        raise UserError(f"{plan.folder} has reached stage {begun}, and the plan has only {len(plan.stages)}.")
    stage = plan.stages[begun - 1]
    is_rewound = isinstance(ckpt.resume_step, int)
    finished = begun if not is_rewound and _is_finished(stage) else begun - 1
    _refuse_edits(plan, begun, finished)
    if finished == begun:
        return Progress(begun, finished)
    step = ckpt.resume_step if isinstance(ckpt.resume_step, int) else store_at(stage.folder).steps()[-1]
    if step > stage.config.max_steps:
        raise UserError(f"Stage {begun} has reached step {step}. To end it there, set its max_steps to that.")
    if begun > 1 and ckpt.resume_from:
        resume = {"resume_step": "auto"}
    return Progress(begun, finished, resume)


def _is_finished(stage: PlannedStage) -> bool:
    """The model is written before the last checkpoint. A callback may have ended the stage early."""
    written = read_lineage(stage.folder / "model")
    if not written or written[-1].step != store_at(stage.folder).steps()[-1]:
        return False
    planned = read_layer(stage.folder / "config.toml").table["max_steps"]
    return bool(stage.config.max_steps <= max(planned, written[-1].step))


def _refuse_edits(plan: StagePlan, begun: int, finished: int) -> None:
    """A change to what has already happened would have no effect."""
    saved = read_layer(plan.folder / "config.toml").table.get("stages", [])
    for stage, earlier in zip(plan.stages[:begun], saved, strict=False):
        before, after = dict(leaves(earlier)), dict(leaves(as_written(stage.own)))
        changed = [key for key in before | after if before.get(key) != after.get(key)]
        if fixed := [key for key in changed if stage.number <= finished or key[0] in FILTER_KEYS]:
            raise UserError(
                f"Stage {stage.number} has {'finished' if stage.number <= finished else 'begun'}, so these "
                f"changes to it would have no effect: {', '.join(map('.'.join, fixed))}. Undo them "
                f"({plan.folder / 'config.toml'} has the plan as it ran), or give another --output-dir."
            )


def _refuse_inputs_in_the_way(plan: StagePlan) -> None:
    first = plan.stages[0].config
    paths = [each.path for each in texts(first) if each.exists]
    paths += filter(None, [plan.ckpt.resume_from])
    paths += [Path(first.orchestrator.offline.data)] if first.orchestrator.offline else []
    root = plan.folder.resolve()
    for path in paths:
        place = path.expanduser().resolve()
        if place == root or any(place.is_relative_to(root / name) for name in (*RUN_ENTRIES, STAGES)):
            raise UserError(f"A new plan in {plan.folder} would set {path} aside. Give another --output-dir.")


def _replaced(table: Table, key: Key) -> Key:
    """What is lost of `table` when `key` is set over it."""
    starts = (key[:end] for end in range(1, len(key)))
    return next((each for each in starts if has(table, each) and not isinstance(get(table, each), dict)), key)
