"""A run's peak memory on each device of its first host, for rollouts as long as its settings allow.

`scripts/bench.py memory` holds the figures for a CPU to measurements. Those for a GPU are arithmetic.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from ...model.kernels import logprobs, rounded_head
from ...model.kernels.chunked_scan import CHUNK_TOKENS
from ...server.engine.forward.prefixes import BLOCK_SIZE
from ...server.engine.forward.states import slots_for
from ...trainer.batching.packing import ample_nodes
from ..config import RunConfig
from ..ranks import count_workers
from ..serving import vllm_shares_gpus
from .machine import GIB, HOST, Machine
from .shape import ModelShape, ScanShape

_BYTES = {"float32": 4, "bfloat16": 2}
_PROCESS = 450 << 20
"""Python, torch and transformers."""
_PROCESS_ON_GPU = 1 * GIB
"""CUDA's context and kernels, on the GPU and again on the host."""
_KEPT_BYTES = {
    "cpu": {"float32": (3.0, 4.2), "bfloat16": (1.8, 2.4)},
    "cuda": {"float32": (5.0, 4.3), "bfloat16": (3.5, 2.9)},
}
"""What the backward pass keeps for each of a shape's `activations`, in whole training and under LoRA."""
_KEPT_OF_EXPERTS = (1.0, 0.6)
"""The share of `expert_activations` that it keeps, in the run's precision. Frozen matrices need no inputs."""
_HOLES = {"cpu": 1.5, "cuda": 1.1}
"""The memory that activations take, with the holes that the allocator leaves between them."""
_SERVER_PASS_TOKENS = 2048
_BYTES_A_LOGIT = 28
_VLLM_AWAKE = 2 * GIB
_AT_REST = ("programs", "weights", "optimizer", "reference", "teacher")


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, Counter[str]]
    """Bytes, by device and by what takes them."""

    def peak(self, device: str) -> int:
        return self.parts.get(device, Counter()).total()

    def describe(self, device: str) -> str:
        shown = [(name, size) for name, size in self.parts[device].most_common() if size >= GIB / 20]
        listed = ", ".join(f"{name} {size / GIB:.1f}" for name, size in shown)
        place = "in the host's memory" if device == HOST else f"on {device}"
        return f"{self.peak(device) / GIB:.1f} GiB {place} ({listed})"


def estimate(config: RunConfig, shape: ModelShape, machine: Machine) -> Estimate:
    """`config` must leave no choice open. A server is counted if the launch chooses for it."""
    parts: dict[str, Counter[str]] = defaultdict(Counter)

    def add_process(device: str, needs: dict[str, float]) -> None:
        parts[device].update({name: int(size) for name, size in needs.items()})
        parts[HOST]["programs"] += _PROCESS
        for place in () if device == HOST else (device, HOST):
            parts[place]["programs"] += _PROCESS_ON_GPU

    workers, here = count_workers(config)
    for device in trainer_devices(config, machine):
        add_process(device, _worker(config, shape, device.partition(":")[0], workers))
    for device in server_devices(config, machine):
        if config.has_embedded_server:
            add_process(device, _server(config, shape, device))
            continue
        # vLLM sleeps through each step, and meanwhile the trainer holds only what outlasts one.
        add_process(device, {})
        awake = Counter({name: size for name, size in parts[device].items() if name in _AT_REST})
        awake.update({name: int(size) for name, size in _server(config, shape, device).items()})
        awake["programs"] += _VLLM_AWAKE
        parts[device] = max(parts[device], awake, key=Counter.total)
    trained = trained_parameters(config, shape)
    if config.needs_server and not config.orchestrator.client.base_url:
        size = 4 if config.trainer.lora else _server_bytes(config)
        parts[HOST]["hand-over"] = trained * size
    if config.ckpt:
        parts[HOST]["checkpoint copy"] = trained * (4 + _state_bytes(config)) * here // workers
    return Estimate(dict(parts))


def trainer_devices(config: RunConfig, machine: Machine) -> list[str]:
    """That of each worker on this host."""
    return [machine.device(config.trainer.device, rank) for rank in range(count_workers(config)[1])]


def server_devices(config: RunConfig, machine: Machine) -> list[str]:
    if config.has_embedded_server:
        return [machine.device(config.inference.device)]
    if not vllm_shares_gpus(config):
        return []
    return [f"cuda:{index}" for index in config.inference.gpus] or trainer_devices(config, machine)


def longest_sampled(config: RunConfig, shape: ModelShape) -> int:
    """What the server's cache must hold at the least."""
    return config.inference.max_model_len or longest_rollout(config, shape)


def longest_rollout(config: RunConfig, shape: ModelShape) -> int:
    return min(config.orchestrator.seq_len, shape.context_length or config.orchestrator.seq_len)


def cache_bytes(config: RunConfig, shape: ModelShape, *, sequences: int, length: int) -> int:
    tokens = sequences * -(-length // BLOCK_SIZE) * BLOCK_SIZE
    blocks = tokens * shape.keys_and_values * _server_bytes(config)
    state = 4 * shape.recurrent_state
    # The server gives up to half of its cache to states, whether or not these sequences need so many.
    taken = min(blocks, slots_for(config.inference.max_sequences) * state)
    return blocks + max(slots_for(sequences) * state, taken)


def sequences_at_once(config: RunConfig) -> int:
    return min(config.inference.max_sequences, config.orchestrator.batch_size * max(1, config.batches_ahead))


def _worker(config: RunConfig, shape: ModelShape, kind: str, workers: int) -> dict[str, float]:
    trainer, size = config.trainer, _BYTES[config.trainer.dtype]
    own, trained = shape.parameters / workers, trained_parameters(config, shape)
    needs = {"weights": own * size + trained * 4 if trainer.lora else own * 4}
    updated = trained if trainer.lora else own  # An adapter is whole on every rank.
    needs |= {"gradients": updated * 4, "optimizer": updated * _state_bytes(config)}
    if config.method.needs_reference(trainer) and not trainer.lora:
        needs["reference"] = own * size
    if config.method.decodes_with_heads:
        needs["heads"] = _q_heads(shape) * (12 + _state_bytes(config))
    if workers > 1:
        # Two layers are gathered at a time, and the embedding while it is used. Each has a whole gradient.
        layers, embedding = 2 * shape.largest_layer, shape.embedding
        needs["gathered weights"] = (
            (layers + embedding) * size if trainer.lora else layers * (size + 4) + embedding * 8
        )
    elif size == 2 and not trainer.lora:
        # A CPU rounds one expert at a time, and keeps none.
        rounded = 1 - shape.expert_parameters / shape.parameters if kind == HOST else 1
        in_use = 1 if trainer.activation_checkpointing else shape.layers
        needs["bfloat16 copy"] = 2 * min(in_use * shape.largest_layer, shape.parameters) * rounded
        if shape.expert_parameters and kind != HOST:
            needs["gradients"] += 4 * shape.largest_layer  # A stack's comes whole, and is then added.
    needs["activations"] = _activations(config, shape, kind, workers)
    if teacher := shape.teacher:
        needs["teacher"] = teacher.parameters / workers * size
        # Its passes keep one layer's activations at a time, and end before the policy's begin.
        layer = replace(teacher, layers=1, activations=teacher.activations // max(teacher.layers, 1))
        gathered = (2 * teacher.largest_layer + teacher.embedding) * size * (workers > 1)
        needs["activations"] = max(
            needs["activations"], _activations(config, layer, kind, workers) + gathered
        )
    return needs


def _activations(config: RunConfig, shape: ModelShape, kind: str, workers: int) -> float:
    trainer, layers, tokens = (
        config.trainer,
        max(shape.layers, 1),
        _largest_pass(config, shape, kind, workers),
    )
    layer = kept_bytes(shape, kind, trainer.dtype, is_adapted=trainer.lora is not None) / layers
    kept = layers * shape.width * 4 + layer if trainer.activation_checkpointing else layers * layer
    if trainer.dtype == "float32":
        logits = 8 * min(logprobs.CHUNK_LOGITS[kind], tokens * shape.vocabulary)
    else:
        logits = (2 if kind == HOST else 12) * min(rounded_head.CHUNK_LOGITS[kind], tokens * shape.vocabulary)
    # The layer whose gradient is being computed needs as much again.
    return tokens * (kept + layer) * _HOLES[kind] + logits


def kept_bytes(shape: ModelShape, kind: str, dtype: str, *, is_adapted: bool) -> float:
    """What all layers keep of one token for the backward pass."""
    of_experts = shape.expert_activations * _BYTES[dtype] * _KEPT_OF_EXPERTS[is_adapted]
    of_scans = 4 * sum(each.heads * _kept_of_head(each, CHUNK_TOKENS[kind]) for each in shape.scans)
    return shape.activations * _KEPT_BYTES[kind][dtype][is_adapted] + of_experts + of_scans


def _kept_of_head(scan: ScanShape, chunk: int) -> float:
    """A token's vectors, its rows of a chunk's squares, and its share of the chunk's first state."""
    return 3 * scan.key + 8 * scan.value + 7 * chunk + 2 * scan.key * scan.value / chunk


def _largest_pass(config: RunConfig, shape: ModelShape, kind: str, workers: int) -> int:
    trainer, settings = config.trainer, config.orchestrator
    longest = min(longest_rollout(config, shape), trainer.max_seq_len or settings.seq_len)
    batch = settings.batch_size * (2 if config.method.source == "pairs" else 1)
    rollouts = min(-(-batch // workers), settings.micro_batch_size or batch)
    tokens = rollouts * longest
    if kind == HOST and (group := _tokens_of_group(config, longest)):
        # There a pass takes further groups only while that makes it faster.
        ample = ample_nodes(kind, is_rounded=trainer.dtype != "float32")
        tokens = min(tokens, group * -(-rollouts // settings.rollouts_per_example), int(max(group, ample)))
    return max(longest, min(trainer.pass_tokens, tokens))


def _tokens_of_group(config: RunConfig, longest: int) -> int | None:
    """With the prompt once. None unless each rollout is one reply of a limited length."""
    settings = config.orchestrator
    is_one_turn = all(each.id in ("qa", "reverse-text") for each in settings.environments)
    if config.is_offline or not is_one_turn or settings.sampling.max_tokens is None:
        return None
    return longest + (settings.rollouts_per_example - 1) * min(settings.sampling.max_tokens, longest)


def _server(config: RunConfig, shape: ModelShape, device: str) -> dict[str, float]:
    inference, size = config.inference, _server_bytes(config)
    sequences, cache = sequences_at_once(config), inference.cache_limit_gb * GIB
    if device == HOST:  # There a block takes memory only once it is written.
        longest, members = longest_rollout(config, shape), config.orchestrator.rollouts_per_example
        length = (_tokens_of_group(config, longest) or members * longest) // members + BLOCK_SIZE
        cache = min(cache, cache_bytes(config, shape, sequences=sequences, length=length))
    adapter = shape.adapter(config.trainer.lora) if config.trainer.lora else 0
    heads = 2 * _q_heads(shape) if config.method.decodes_with_heads else 0
    layer = (shape.activations + shape.expert_activations) / max(shape.layers, 1) * size
    return {
        "server's weights": (shape.parameters + adapter) * size / inference.tensor_parallel + heads * 4,
        "server's cache": cache,
        "server's pass": _SERVER_PASS_TOKENS * layer + sequences * shape.vocabulary * _BYTES_A_LOGIT,
    }


def _server_bytes(config: RunConfig) -> int:
    """Only vLLM's precision is left open."""
    return _BYTES.get(config.inference.dtype, 4 if config.inference.device == HOST else 2)


def trained_parameters(config: RunConfig, shape: ModelShape) -> int:
    return shape.adapter(config.trainer.lora) if config.trainer.lora else shape.parameters


def _state_bytes(config: RunConfig) -> int:
    optimizer = config.trainer.optim
    return 8 if optimizer.type == "adamw" else 4 * bool(optimizer.momentum)


def _q_heads(shape: ModelShape) -> int:
    return 2 * 2 * shape.width * (shape.width + shape.vocabulary)
