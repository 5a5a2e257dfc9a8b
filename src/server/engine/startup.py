"""Loading the model, and finding by trial the fastest runner that is right for it."""

import gc
import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ...core.errors import UserError, first_line
from ...core.memory import return_freed_memory
from ...model.devices import must_fit, pick_device, pick_dtype
from ...model.files.source import adapter_base, is_adapter
from ...model.loading import load_model, model_width
from ...model.precision import round_vectors
from ..config import InferenceConfig
from .batched import BatchedRunner, BlockModel
from .forward.attention import BlockStore
from .forward.prefixes import BLOCK_SIZE
from .forward.states import FEWEST_SLOTS, slots_for
from .forward.steering import Steering
from .hybrid import HybridRunner
from .runner import Runner
from .trials import plain_logits, plain_runner, step_through, try_attention, try_batching
from .updates import Update, UpdateReader

logger = logging.getLogger(__name__)

_LENGTH_WITHOUT_LIMIT = 8192
_TRIAL_LENGTH = 7


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    reader: UpdateReader
    steering: Steering
    vocabulary_size: int
    max_model_len: int
    deterministic: bool
    dtype: torch.dtype
    unbatched_reason: str | None = None
    """Why it is sampled one sequence at a time, if it is."""


@must_fit("The server needs room for the model, and for its cache_gb.")
def load_runner(path: Path, config: InferenceConfig, context_length: int | None) -> LoadedModel:
    loaded = _load_base(path, config, context_length)
    if is_adapter(path):
        loaded.runner.load(Update(None, loaded.reader.read_adapter(path)))
    return loaded


def _load_base(path: Path, config: InferenceConfig, context_length: int | None) -> LoadedModel:
    length = config.max_model_len or context_length or _LENGTH_WITHOUT_LIMIT
    if context_length is not None and length > context_length:
        raise UserError(f"max_model_len is {length}, but the model takes at most {context_length} tokens.")
    device = pick_device(config.device)
    base = adapter_base(path).path if is_adapter(path) else path
    dtype = pick_dtype(config.dtype, device, lambda: model_width(base))
    model = _load(base, device, dtype)
    reader = UpdateReader(model, dtype)
    vocabulary = len(model.get_input_embeddings().get_parameter("weight"))
    tokens = [(vocabulary // 3 + 37 * index) % vocabulary for index in range(min(_TRIAL_LENGTH, length))]
    expected = plain_logits(model, tokens, dtype)
    if not expected.exact.isfinite().any(-1).all() or expected.exact.isnan().any():
        raise UserError(f"The model in {path} gives logits that are not numbers: its weights are damaged.")
    passed_over = ""
    for with_kernels in (True, False) if _suits_kernels(device) else (False,):
        try:
            if dtype != torch.float32:
                try_attention(model, tokens, expected, dtype)
            block_model = _with_kernels(model, config) if with_kernels else BlockModel(model)
            trial_store = try_batching(block_model, tokens, expected, length)
        except torch.OutOfMemoryError:
            raise  # A slower runner has other bits, so a busy GPU must not choose it.
        except Exception as error:  # A model that was not written for this can fail in any way.
            passed_over = first_line(error)
            logger.debug("This way of batching is not possible: %s", passed_over, exc_info=True)
        else:
            if passed_over:
                logger.warning("The server samples slowly, without its GPU kernels: %s", passed_over)
            return_freed_memory()  # Packing has freed a model's worth.
            blocks, slots, length = _size_cache(config, trial_store, length)
            del trial_store
            steering = Steering.of(model, path, device, vocabulary, config.ilql_beta)
            batched = (HybridRunner if slots else BatchedRunner)(block_model, blocks, slots)
            if device.type == "cuda":
                # The first pass takes the cache's memory: now, before a trainer on the same GPU can.
                step_through(batched, tokens[:1])
            return LoadedModel(batched, reader, steering, vocabulary, length, True, dtype)
        model = block_model = None  # type: ignore[assignment]
        gc.collect()  # The changed model refers to itself, and must go before the unchanged one is loaded.
        model = _load(base, device, dtype)
    logger.info(
        "This model cannot be batched exactly, so the server samples one sequence at a time: %s", passed_over
    )
    runner, repeats = plain_runner(model, tokens, expected.exact, dtype)
    steering = Steering.of(model, path, device, vocabulary, config.ilql_beta)
    return LoadedModel(runner, reader, steering, vocabulary, length, repeats, dtype, passed_over)


def _suits_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def _with_kernels(model: PreTrainedModel, config: InferenceConfig) -> BlockModel:
    from .cuda.model import GraphModel  # It needs Triton, which not every build of torch brings.

    return GraphModel(model, config.max_sequences)


def _load(path: Path, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    model = load_model(path, device, dtype).requires_grad_(False)
    round_vectors(model, dtype)
    return model


def _size_cache(config: InferenceConfig, like: BlockStore, length: int) -> tuple[int, int, int]:
    """The numbers of blocks and of slots, and the longest sequence that they are sure to hold."""
    needed, room, slots = -(-length // BLOCK_SIZE), int(config.cache_limit_gb * 2**30), 0
    most_blocks, block_bytes = 2 * config.max_sequences * needed, like.bytes_per_block
    if like.bytes_per_slot:
        # Keys and values get half if they can use it, and more if the user's max_model_len needs that.
        for_blocks = min(room // 2, most_blocks * block_bytes)
        for_blocks = max(for_blocks, needed * block_bytes if config.max_model_len else 0)
        slots = min(slots_for(config.max_sequences), (room - for_blocks) // like.bytes_per_slot)
        slots = max(slots, FEWEST_SLOTS)
        room -= slots * like.bytes_per_slot
    blocks = 0 if room < 0 else min(room // block_bytes if block_bytes else most_blocks, most_blocks)
    if blocks >= needed:
        return blocks, slots, length
    holds = f"A cache of {config.cache_limit_gb:g} GiB holds {blocks * BLOCK_SIZE} of this model's tokens"
    if config.max_model_len is not None or blocks == 0:
        raise UserError(f"{holds}, but max_model_len is {length}. Raise the server's cache_gb.")
    logger.info("%s, so that is the longest sequence. For more, raise the server's cache_gb.", holds)
    return blocks, slots, blocks * BLOCK_SIZE
