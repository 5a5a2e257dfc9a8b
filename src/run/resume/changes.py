"""What differs between a checkpoint's launch and this one, and which differences cannot work."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...core.errors import UserError
from ...core.plugins import split_spec
from ...orchestrator.environments.config import BUILT_IN_ENVIRONMENTS, QAConfig, ReverseTextConfig
from ...trainer.config import learning_rate
from ..config import RunConfig
from ..dump import saved_table
from .choices import with_choices
from .plan import LaunchPlan, Resume
from .record import LaunchRecord, read_sources
from .sources import MODEL_KEY

logger = logging.getLogger(__name__)

_NEW_BUFFER = "To start a new buffer, pass --ckpt.skip-buffer."


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key}: {_show(self.before)} -> {_show(self.after)}"


def refuse_what_cannot_work(plan: LaunchPlan, resume: Resume) -> None:
    before, after = resume.saved_config, plan.config
    new_run = f"Start a new run from its weights, with --model-name {resume.checkpoint.path / 'model'}."
    if not after.method.resumes_from(before.method):
        was, now = before.algorithm, after.algorithm
        if was == now:
            raise UserError(f"A run of {was} cannot change between given pairs and its own groups. {new_run}")
        raise UserError(f"A checkpoint of {was} cannot go on as {now}. {new_run}")
    if before.trainer.lora != after.trainer.lora:
        raise UserError(f"A resume cannot change [trainer.lora], which decides what is trained. {new_run}")
    if before.trainer.optim.type != after.trainer.optim.type and not plan.ckpt.skip_optimizer:
        raise UserError(
            f"The checkpoint holds the state of {before.trainer.optim.type}, which "
            f"{after.trainer.optim.type} cannot use. To start a new optimizer, pass --ckpt.skip-optimizer."
        )
    if plan.ckpt.skip_buffer:
        return
    if after.is_offline and _examples(before) != _examples(after):
        raise UserError(
            "The checkpoint holds the examples as they were read, so a new [offline], seq_len or "
            "chat_template_kwargs would change nothing. To read them anew, pass --ckpt.skip-buffer."
        )
    if _task(before) != _task(after):
        raise UserError(
            f"The checkpoint's buffer holds the problems of {_task(before)}, not of {_task(after)}. "
            + _NEW_BUFFER
        )
    if _holdout(before) != _holdout(after):
        raise UserError(
            f"eval.holdout was {_show(_holdout(before))} and is now {_show(_holdout(after))}, but the saved "
            f"buffer was split the old way, so held-out problems could be trained on. {_NEW_BUFFER}"
        )


def find_changes(config: RunConfig, record: LaunchRecord, resume: Resume) -> list[Change]:
    # A setting that is left open has what was in effect, so neither spelling it out nor dropping it counts.
    before, after = (
        dict(_flat(saved_table(with_choices(each, (record.choices or {}) | resume.choices))))
        for each in (resume.saved_config, config)
    )
    changes = [
        Change(key, before.get(key), after.get(key))
        for key in {**before, **after}
        if before.get(key) != after.get(key) and key != "output_dir" and not _only_moved(key, record, resume)
    ]
    for key, source in record.sources.items():
        saved = resume.record.sources.get(key)
        if key != MODEL_KEY and saved and saved.digest != source.digest and saved.text == source.text:
            changes.append(Change(f"content of {source.text} ({key})", saved.digest[:12], source.digest[:12]))
    return changes


def announce(plan: LaunchPlan, record: LaunchRecord, resume: Resume, changes: list[Change]) -> None:
    checkpoint = resume.checkpoint
    listed = "".join(f"\n  {change}" for change in changes)
    logger.info("Resuming from step %d (%s).", checkpoint.step, checkpoint.path)
    if changes:
        logger.warning("Changed since that checkpoint:%s", listed)
    _announce_curve(resume.saved_config, plan.config, checkpoint.step)
    names_other_data = any(_may_change_problems(change, plan.config) for change in changes)
    sets_from_scratch = plan.sets_from_scratch or any("from_scratch" in change.key for change in changes)
    if (names_other_data or sets_from_scratch) and not plan.ckpt.skip_buffer:
        cause = (
            "The dataset may have changed" if names_other_data else "from_scratch is only for a new buffer"
        )
        logger.warning("%s, but a resume goes on with the saved problems and history. %s", cause, _NEW_BUFFER)
    for name, was in resume.record.machine.items():
        if record.machine.get(name, was) != was:
            logger.warning(
                "%s: %s -> %s, so the bits may differ from an unbroken run's.",
                name,
                was,
                record.machine[name],
            )
    if not checkpoint.manifest.exact:
        logger.warning(
            "This checkpoint is inexact (%s), so the run will differ from an unbroken one. No draw is lost.",
            checkpoint.manifest.inexact_reason
            or "a short queue, a failure, or a setup that is not repeatable",
        )


def announce_finished(config: RunConfig, resume: Resume) -> None:
    checkpoint, saved = resume.checkpoint, resume.record
    record = saved.model_copy(update={"sources": read_sources(config, saved.model_pin)})
    unused = "".join(
        f"\n  {change}"
        for change in find_changes(config, record, resume)
        if not change.key.startswith(("max_steps", "ckpt.", "log."))
    )
    advice = "To train on, raise --max-steps."
    if unused:
        advice = (
            f"Nothing was trained with these changes:{unused}\nTo train on with them, raise --max-steps. "
            "To use them from step 1, start a run in another --output-dir."
        )
    logger.warning(
        "This run is already finished: %s is at step %d of %d. %s",
        *(checkpoint.path, checkpoint.step, config.max_steps, advice),
    )


def _may_change_problems(change: Change, config: RunConfig) -> bool:
    """The user's own environment can make its problems from any argument."""
    if "orchestrator.environment." not in change.key:
        return False
    is_own = any(
        not isinstance(each, QAConfig | ReverseTextConfig) for each in config.orchestrator.environments
    )
    return is_own or any(part in change.key for part in (".dataset_", ".encoding", ".delimiter"))


def _announce_curve(before: RunConfig, after: RunConfig, step: int) -> None:
    def rates(at: int) -> tuple[float, float]:
        return learning_rate(before.trainer, at, before.max_steps), learning_rate(
            after.trainer, at, after.max_steps
        )

    steps = sorted({step + 1, (step + 1 + after.max_steps) // 2, after.max_steps})
    if step < after.max_steps and any(old != new for old, new in map(rates, steps)):
        points = "; ".join("step {}: {:.3g} -> {:.3g}".format(at, *rates(at)) for at in steps)
        logger.warning("The learning rate follows a new curve. At %s.", points)


def _only_moved(key: str, record: LaunchRecord, resume: Resume) -> bool:
    now, saved = record.sources.get(key), resume.record.sources.get(key)
    return (
        now is not None
        and saved is not None
        and now.digest == saved.digest
        and (split_spec(now.text)[1] == split_spec(saved.text)[1])
    )


def _task(config: RunConfig) -> str:
    """Only what decides how saved rows are read. One's own environment may be renamed or edited."""
    environments = config.orchestrator.environments
    kinds = [each.id if each.id in BUILT_IN_ENVIRONMENTS else "your own environment" for each in environments]
    return kinds[0] if len(kinds) == 1 else f"{len(kinds)} environments ({', '.join(sorted(kinds))})"


def _examples(config: RunConfig) -> object:
    return config.orchestrator.offline, config.orchestrator.seq_len, config.model.chat_template_kwargs


def _holdout(config: RunConfig) -> float | None:
    return config.orchestrator.eval.holdout if config.orchestrator.eval else None


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _show(value: Any) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
