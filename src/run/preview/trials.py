"""The trials with which a run's own parts choose between fast and plain paths."""

import asyncio
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ...core.errors import RunError, first_line
from ...model.files.source import ModelSource
from ...model.tokenizer import ChatTokenizer
from ...orchestrator.clients.client import UNREPEATABLE
from ...server.engine.startup import load_runner
from ...trainer.config import SGDConfig, TrainerConfig
from ..build import Builder
from ..checks import check_servers
from ..config import RunConfig
from ..memory.machine import HOST, Machine
from ..memory.shape import ModelShape
from ..serving import Serving
from .miniature import miniature_config, write_miniature

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 3.0
_BYTES_IN_A_TRIAL = 12
"""For each weight of a miniature: itself in float32, its gradient, and room to spare."""


@dataclass(frozen=True)
class Finding:
    is_fast: bool | None
    """None if it could not be found out, or if the run has no such part."""
    reason: str | None = None
    """Why it is not fast, or not known."""
    inexact_reason: str | None = None
    longest: int | None = None
    """The most tokens in a sampled sequence."""


def try_trainer(builder: Builder) -> Finding:
    trainer = builder.trainer()
    found = Finding(trainer.no_tree_reason is None, trainer.no_tree_reason, trainer.inexact_reason)
    del trainer
    _free_memory()
    return found


def try_server(builder: Builder, context_length: int | None) -> Finding:
    with torch.inference_mode():
        loaded = load_runner(builder.source.path, builder.settled.inference, context_length)
    reason, inexact_reason = loaded.unbatched_reason, None if loaded.deterministic else UNREPEATABLE
    found = Finding(reason is None, reason, inexact_reason, loaded.max_model_len)
    del loaded
    _free_memory()
    return found


async def ask_servers(config: RunConfig, source: ModelSource) -> Finding:
    """Those that the user has started. They are sent no weights."""
    settings = config.orchestrator.client
    brief = settings.model_copy(update={"connect_timeout": min(settings.connect_timeout, CONNECT_SECONDS)})
    client = Serving(brief, source, ()).client()
    try:
        served = await asyncio.wait_for(client.connect(), 5 * CONNECT_SECONDS)
    except (RunError, TimeoutError):
        return Finding(None, "it does not answer, and a run would wait for it")
    finally:
        await client.close()
    cards = [replica.card for replica in client.replicas]
    check_servers(config, source, cards)
    is_batched = all(card.is_batched for card in cards)
    reason = None if is_batched else "the server's log says why"
    return Finding(is_batched, reason, served.inexact_reason, served.max_model_len)


def in_miniature(builder: Builder, tokenizer: ChatTokenizer, machine: Machine) -> Builder | None:
    """A builder for the same paths, that needs no optimizer state and no second model."""
    config, folder = builder.settled, builder.folder.scratch / "miniature"
    try:
        miniature_config(builder.source.path).save_pretrained(folder)
        room = min(machine.memory(device) or 0 for device in (HOST, machine.device(config.trainer.device)))
        if ModelShape.read(folder).parameters * _BYTES_IN_A_TRIAL > room:
            return None
        write_miniature(folder, tokenizer)
    except Exception as error:  # A config's checks may refuse fewer layers in any way.
        logger.debug("The model has no miniature: %s", first_line(error), exc_info=True)
        return None
    kept = {"device", "dtype", "lora", "deterministic", "activation_checkpointing", "micro_batch_tokens"}
    trainer = TrainerConfig(
        **{name: getattr(config.trainer, name) for name in kept},
        optim=SGDConfig(momentum=0),
    )
    settled = config.model_copy(update={"trainer": trainer, "algorithm": "sft"})
    return replace(builder, settled=settled, source=replace(builder.source, path=folder))


def on_miniature(trial: Callable[[], Finding]) -> Finding:
    """Its failure need not be the model's, and must not hide what else the check has found."""
    try:
        return trial()
    except Exception as error:
        logger.debug("The miniature's traceback:", exc_info=True)
        return Finding(None, f"the miniature failed: {first_line(error).removesuffix('.')}")


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
