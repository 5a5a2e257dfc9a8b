"""What a run's algorithm needs from its config, and the keys that it would ignore."""

import importlib.util
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from ..buffers.config import GuidedConfig
from ..core.config import flag_name
from ..core.errors import UserError
from ..model.files.source import ModelSource, adapter_base, is_adapter, read_json_object
from ..orchestrator.environments.config import AgentConfig, QAConfig, VerifiersConfig
from ..trainer.algorithms import ALGORITHMS, loss_reads
from .config import LogConfig, RunConfig
from .dump import saved_table, to_toml
from .ranks import check_workers
from .resume.changes import refuse_what_cannot_work
from .resume.plan import LaunchPlan
from .serving import check_serving

if TYPE_CHECKING:
    from ..orchestrator.clients.discovery import ModelCard

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = (
    "orchestrator.rollouts_per_example",
    "orchestrator.schedule",
    "orchestrator.advantage_type",
    "orchestrator.length_penalty",
    "orchestrator.mask_truncated_completions",
    "orchestrator.max_failure_rate",
    "orchestrator.keep_scores",
    "orchestrator.sampling.temperature",
    "orchestrator.buffer",
)
_BUFFERS_BY_REWARD = ("online-difficulty", "difficulty-pool", "adaptive", "guided")
_SERVER_KEYS = (
    "orchestrator.sampling.max_tokens",
    "orchestrator.sampling.stop",
    "orchestrator.client",
    "inference",
)


def check_plan(plan: LaunchPlan) -> None:
    """What can be refused without loading anything."""
    if plan.config.stages is not None:
        raise UserError("This command starts a single run, so its settings cannot have [[stages]].")
    to_toml(saved_table(plan.config))
    if plan.resume:
        refuse_what_cannot_work(plan, plan.resume)
    check_algorithm(plan.config)
    _check_template_kwargs(plan.config)
    check_serving(plan.config)
    check_workers(plan.config)
    check_trackers(plan.config.log)
    if plan.config.trainer.lora and importlib.util.find_spec("peft") is None:
        from ..model.adapters import require_peft

        require_peft()


def check_algorithm(config: RunConfig) -> None:
    """A key at its default passes, because a saved config spells every default out."""
    for key, reason in _ignored_keys(config):
        if key == "inference" and config.inference.is_untouched:
            continue
        if changed := _first_changed(config, key):
            flag = flag_name(tuple(changed.split(".")))
            raise UserError(f"--algorithm {config.algorithm} would ignore {changed} ({flag}): {reason}.")
    _check_reward(config)
    _check_guided(config)
    _check_teacher(config)
    is_own = config.advantage in config.user_code()
    if config.advantage and not is_own and config.orchestrator.rollouts_per_example == 1:
        raise UserError(
            f"--algorithm {config.algorithm} compares the rollouts of one problem, so with one it would "
            "train nothing. Raise --orchestrator.rollouts-per-example, or use --algorithm ppo."
        )
    offline = config.orchestrator.offline
    if config.method.source == "scored_examples" and offline is None:
        raise UserError(
            f"--algorithm {config.algorithm} learns from scored samples. Give --orchestrator.offline.data: "
            "a run's folder, or a table with prompt, completion and reward columns."
        )
    if offline and Path(offline.data).expanduser().resolve().is_relative_to(config.output_dir.resolve()):
        raise UserError(
            f"{offline.data} lies in this run's own folder, whose files it would replace. "
            "Give another --output-dir."
        )
    if config.inference.ilql_beta is not None:
        raise UserError(
            "inference.ilql_beta is for rl serve and rl eval. A run sets it with --trainer.ilql.beta."
        )


def _check_template_kwargs(config: RunConfig) -> None:
    is_raw = (
        isinstance(each, QAConfig) and each.args.raw_prompt for each in config.orchestrator.environments
    )
    if config.model.chat_template_kwargs and all(is_raw):
        raise UserError("raw_prompt uses no chat template, so chat_template_kwargs would change nothing.")


def _check_reward(config: RunConfig) -> None:
    settings = config.orchestrator
    if settings.has_reward:
        return
    uses = {
        f"--algorithm {config.algorithm}": config.method.needs_reward,
        "An evaluation": settings.eval is not None,
        f"--buffer.type {settings.buffer.type}": settings.buffer.type in _BUFFERS_BY_REWARD,
    }
    if use := next((name for name, applies in uses.items() if applies), None):
        way = " With one, give the pairs as --orchestrator.offline.data." * (config.method.source == "pairs")
        raise UserError(f"{use} needs a reward, and this run has none. Give --reward.{way}")


def _check_guided(config: RunConfig) -> None:
    settings = config.orchestrator
    if not isinstance(buffer := settings.buffer, GuidedConfig):
        return
    if settings.rollouts_per_example == 1:
        raise UserError(
            "--buffer.type guided goes by how a group's rewards differ. "
            "Raise --orchestrator.rollouts-per-example."
        )
    if buffer.stop_early and settings.rollouts_per_example == 2:
        raise UserError("--buffer.stop-early compares half of a group, so it needs 3 rollouts or more.")
    settled = config.settled_buffer
    if (
        isinstance(settled, GuidedConfig)
        and not settled.replay
        and buffer.capacity != GuidedConfig().capacity
    ):
        raise UserError("Equal rewards teach in this run, so --buffer.capacity needs --buffer.replay.")
    are_agents = (
        isinstance(each, AgentConfig) or (isinstance(each, VerifiersConfig) and each.args.venv)
        for each in settings.environments
    )
    if all(are_agents) and (buffer.solution_column or buffer.max_help not in (0, GuidedConfig().max_help)):
        raise UserError("An agent gets no help, so --buffer.solution-column and max-help have no effect.")


def _check_teacher(config: RunConfig) -> None:
    teacher = config.method.settled(config.trainer).teacher
    is_read = loss_reads(config.trainer, "teacher_logprobs")
    if teacher is None and (is_read or config.method.teacher_coef):
        who = f"The loss {config.trainer.loss.type}" if is_read else f"--algorithm {config.algorithm}"
        raise UserError(f"{who} needs a teacher. Give --trainer.teacher.name, or --trainer.teacher.base-url.")
    if teacher and not (teacher.coef or is_read):
        raise UserError(
            "The teacher would have no effect. Give --trainer.teacher.coef above 0 to add its term to the "
            "reward's, or leave that out and use --algorithm distill."
        )
    if teacher and teacher.base_url in config.orchestrator.client.base_urls:
        raise UserError(
            f"{teacher.base_url} is sent the student's weights, so it cannot also be the teacher."
        )


def check_servers(config: RunConfig, source: ModelSource, cards: Sequence["ModelCard"]) -> None:
    if config.trainer.lora:
        _check_adapter_support(source, [card.vllm_release for card in cards if card.kind == "vllm"])
    other = next((card.kind for card in cards if card.kind != "rl"), None)
    if config.method.decodes_with_heads and other:
        raise UserError(
            f"{other} cannot decode with ILQL's heads, so it would evaluate plain imitation. "
            "Use the embedded server or `rl serve`, or pass --no-eval."
        )


def _check_adapter_support(source: ModelSource, vllm_releases: Sequence[tuple[int, int] | None]) -> None:
    """A new adapter changes nothing, so no trial can show that a server ignores it."""
    if not vllm_releases:
        return
    base = adapter_base(source.path) if is_adapter(source.path) else source
    if not str(read_json_object(base.path / "config.json").get("model_type")).startswith("qwen3_5"):
        return
    fault = "Before 0.33, vLLM ignores an adapter of a Qwen3.5 model, and samples from the base model."
    if old := next((release for release in vllm_releases if release and release < (0, 33)), None):
        raise UserError(
            f"{fault} This one is {old[0]}.{old[1]}. "
            "Upgrade it, use the embedded server, or train without LoRA."
        )
    if None in vllm_releases:
        logger.warning("%s This one does not tell its release, so make sure of it.", fault)


def ignored_keys(config: RunConfig) -> list[tuple[str, ...]]:
    """Those that the algorithm has no use for, and that can be left out."""
    return [tuple(key.split(".")) for key, _ in _ignored_keys(config) if key != "orchestrator.environment"]


def _ignored_keys(config: RunConfig) -> Iterator[tuple[str, str]]:
    settings = config.orchestrator
    for name, other in ALGORITHMS.items():
        if other.table not in (None, config.method.table):
            yield f"trainer.{other.table}", f"it is for --algorithm {name}"
    if config.method.teacher_coef is None:
        taught = (name for name, other in ALGORITHMS.items() if other.teacher_coef is not None)
        yield "trainer.teacher", f"it is for --algorithm {' or '.join(taught)}"
    if not config.is_offline:
        offline = (
            name for name, other in ALGORITHMS.items() if (other.from_data or other).source != "rollouts"
        )
        yield "orchestrator.offline", f"it is for --algorithm {' or '.join(offline)}"
    for key, reason in config.method.ignores.items():
        # Naming the algorithm's own advantage changes nothing.
        if key != "orchestrator.advantage_type" or settings.advantage_type != config.method.advantage:
            yield key, reason
    if config.is_offline:
        if config.async_level:
            yield "async_level", "it samples no rollouts"
        yield from ((key, "it samples no rollouts") for key in _SAMPLING_KEYS)
        if settings.eval is None:
            yield from ((key, "it samples only to evaluate, and there is no [eval]") for key in _SERVER_KEYS)
        if len({environment.weight for environment in settings.environments}) > 1:
            yield "orchestrator.environment", "an epoch has each example once, whatever the weights"


def _first_changed(config: RunConfig, key: str) -> str | None:
    """The first key, at or under `key`, that is not at its default."""
    value: Any = config
    default: Any = RunConfig(model=config.model)
    for name in key.split("."):
        value, default = getattr(value, name), getattr(default, name, None)
    if value == default:
        return None
    if isinstance(value, BaseModel) and isinstance(default, BaseModel):
        names = sorted((name for name, _ in value), key=lambda name: name != "type")
        return next(filter(None, (_first_changed(config, f"{key}.{name}") for name in names)), key)
    return key


def check_trackers(config: LogConfig) -> None:
    for name in config.trackers:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"--log.{name} needs an extra: pip install 'rl-orchestrator[{name}]'")
