"""Loading the model, and finding by trial the fastest runner that is right for it."""

import gc
import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...core.errors import UserError, first_line
from ...core.memory import return_freed_memory
from ...model.devices import must_fit, pick_device
from ...model.loading import load_model
from ...model.weights import WeightLayout, WeightReader
from ..config import InferenceConfig
from .batched import BatchedRunner, BlockModel
from .plain import PlainRunner
from .prefixes import BLOCK_SIZE, Block, Node
from .runner import Context, Runner
from .steering import Steering

logger = logging.getLogger(__name__)

_LENGTH_WITHOUT_LIMIT = 8192
_TRIAL_LENGTH = 7


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    reader: WeightReader
    steering: Steering
    vocabulary_size: int
    max_model_len: int
    deterministic: bool
    dtype: torch.dtype = torch.float32


@must_fit("The server needs room for the model in float32, and for its cache_gb.")
def load_runner(path: Path, config: InferenceConfig, context_length: int | None) -> LoadedModel:
    length = config.max_model_len or context_length or _LENGTH_WITHOUT_LIMIT
    if context_length is not None and length > context_length:
        raise UserError(f"max_model_len is {length}, but the model takes at most {context_length} tokens.")
    device = pick_device(config.device)
    model = load_model(path, device).requires_grad_(False)
    reader = WeightReader(WeightLayout.of(model))
    vocabulary = len(model.get_input_embeddings().get_parameter("weight"))
    tokens = [(vocabulary // 3 + 37 * index) % vocabulary for index in range(min(_TRIAL_LENGTH, length))]
    expected = model(input_ids=torch.tensor([tokens], device=device), use_cache=False).logits[0]
    if not expected.isfinite().any(-1).all() or expected.isnan().any():
        raise UserError(f"The model in {path} gives logits that are not numbers: its weights are damaged.")
    passed_over = ""
    for with_kernels in (True, False) if _suits_kernels(device) else (False,):
        try:
            block_model = _with_kernels(model, config) if with_kernels else BlockModel(model)
            block_bytes = _try_batching(block_model, tokens, expected, length)
        except torch.OutOfMemoryError:
            raise  # A slower runner has other bits, so a busy GPU must not choose it.
        except Exception as error:  # A model that was not written for this can fail in any way.
            passed_over = first_line(error)
            logger.debug("This way of batching is not possible: %s", passed_over, exc_info=True)
        else:
            if passed_over:
                logger.warning("The server samples slowly, without its GPU kernels: %s", passed_over)
            return_freed_memory()  # Packing has freed a model's worth.
            blocks, length = _size_cache(config, block_bytes, length)
            steering = Steering.of(model, path, device, vocabulary, config.ilql_beta)
            batched = BatchedRunner(block_model, blocks)
            if device.type == "cuda":
                # The first pass takes the cache's memory: now, before a trainer on the same GPU can.
                _step_through(batched, tokens[:1])
            return LoadedModel(batched, reader, steering, vocabulary, length, True)
        model = block_model = None  # type: ignore[assignment]
        gc.collect()  # The changed model refers to itself, and must go before the unchanged one is loaded.
        model = load_model(path, device).requires_grad_(False)
    logger.info("This model cannot be batched exactly, so the server samples one sequence at a time.")
    runner, repeats = _plain_runner(model, tokens, expected)
    steering = Steering.of(model, path, device, vocabulary, config.ilql_beta)
    return LoadedModel(runner, reader, steering, vocabulary, length, repeats)


def _suits_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def _with_kernels(model: PreTrainedModel, config: InferenceConfig) -> BlockModel:
    from .cuda.model import GraphModel  # It needs Triton, which not every build of torch brings.

    return GraphModel(model, config.max_sequences)


def _try_batching(model: BlockModel, tokens: list[int], expected: Tensor, length: int) -> int:
    """Raise unless the model is right, and gives the same bits in a crowd. Returns the bytes of a block."""
    store = model.new_store(3)
    ours, theirs = _chain(tokens, 0), _chain(tokens[::-1] * 3, 1)[:length]
    # A token at the last position exposes rotary embeddings that change with the longest sequence.
    far = Node(tokens[0], length - 1, Block((2,)))
    model.check(ours)
    alone = [model.run(store, part, [], range(len(part))) for part in (ours[:-1], ours[-1:])]
    if not _close(torch.cat(alone), expected):
        raise NotImplementedError("its logits differ from a plain forward pass")
    crowd = [*theirs, far, *ours]
    crowded = model.run(store, crowd, [], range(len(crowd) - len(ours), len(crowd)))
    if not torch.equal(torch.cat(alone), crowded):
        raise NotImplementedError("its logits depend on the batch")
    return store.bytes_per_block


def _chain(tokens: list[int], block: int) -> list[Node]:
    return [Node(token, position, Block((block,))) for position, token in enumerate(tokens)]


def _close(logits: Tensor, expected: Tensor) -> bool:
    """Trained models magnify rounding a hundredfold at the odd position, so the strict test is the median."""
    if logits.shape != expected.shape:
        return False
    logits, expected = logits.clamp(min=-1e4), expected.clamp(min=-1e4)  # Some models rule tokens out.
    errors = (logits - expected).abs().amax(1) / expected.abs().median()
    return bool(errors.median() < 1e-3 and errors.max() < 0.05)


def _size_cache(config: InferenceConfig, block_bytes: int, length: int) -> tuple[int, int]:
    """The number of blocks, and the longest sequence that they are sure to hold."""
    needed = -(-length // BLOCK_SIZE)
    blocks = min(int(config.cache_limit_gb * 2**30) // block_bytes, 2 * config.max_sequences * needed)
    if blocks >= needed:
        return blocks, length
    holds = f"A cache of {config.cache_limit_gb:g} GiB holds {blocks * BLOCK_SIZE} of this model's tokens"
    if config.max_model_len is not None or blocks == 0:
        raise UserError(f"{holds}, but max_model_len is {length}. Raise the server's cache_gb.")
    logger.info("%s, so that is the longest sequence. For more, raise the server's cache_gb.", holds)
    return blocks, blocks * BLOCK_SIZE


def _plain_runner(model: PreTrainedModel, tokens: list[int], expected: Tensor) -> tuple[PlainRunner, bool]:
    """A runner that carries the model's state only if that is right, and whether it repeats its bits."""
    runner = PlainRunner(model, carry_state=True)
    try:
        logits = _step_through(runner, tokens)
        if _close(logits, expected[-len(logits) :]):
            return runner, torch.equal(logits, _step_through(runner, tokens))
    except Exception as error:
        logger.debug("The model's state cannot be carried: %s", first_line(error), exc_info=True)
    runner = PlainRunner(model, carry_state=False)
    return runner, torch.equal(_step_through(runner, tokens), _step_through(runner, tokens))


def _step_through(runner: Runner, tokens: list[int]) -> Tensor:
    """The logits after each of the last few tokens, fed one at a time."""
    context, logits = Context(tokens[:-3]), []
    for token in tokens[-3:]:
        context.tokens.append(token)
        logits.append(runner.predict([context])[0].logits)
    runner.forget(context)
    runner.tokens_computed = 0
    return torch.stack(logits)
