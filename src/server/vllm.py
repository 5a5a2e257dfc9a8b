"""vLLM as a server that the run starts: its flags, its environment and its GPUs."""

import json
import os
import secrets
import shutil
import socket
import sys
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import UserError
from ..model.files.source import ModelSource, is_adapter, read_json_object
from .config import DEFAULT_CACHE_GB, EngineConfig, InferenceConfig
from .process import HOST, Program

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""vLLM takes no other upper bound."""

_ENVIRONMENT = {
    # The routes for new weights. They take no key, which is why the server is bound to loopback.
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


@dataclass(frozen=True)
class Adapters:
    rank: int
    at_once: int
    """How many versions may be sampling at the same time."""


def vllm_programs(
    source: ModelSource,
    config: EngineConfig,
    adapters: Adapters | None,
    *,
    sleeps: bool = False,
    settled: Future[InferenceConfig] | None = None,
) -> list[Program]:
    """One server for every `tensor_parallel` GPUs. One that `sleeps` shares them with the trainer."""
    command = [find_vllm(), "serve", str(source.path), "--served-model-name", source.name, "--host", HOST]
    command += _flags(config, adapters) + ["--enable-sleep-mode"] * sleeps
    # With GPUs to itself, it fills them.
    is_bounded = sleeps or (config.device != "cpu" and config.cache_limit_gb != DEFAULT_CACHE_GB)
    cache_gb = config.cache_limit_gb if is_bounded else None
    environment = _ENVIRONMENT | ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if adapters else {})
    places = _places(config)
    return [
        _program([*command, "--port", str(port)], environment | place, port, cache_gb, settled)
        for place, port in zip(places, _free_ports(len(places)), strict=True)
    ]


def check_vllm_model(source: ModelSource, config: EngineConfig, *, reloads: bool) -> None:
    """`reloads` is whether it will be handed whole weights."""
    if is_adapter(source.path):
        raise UserError(f"vLLM cannot start from the adapter {source.name}. Name a whole model.")
    settings = read_json_object(source.path / "config.json")
    is_tied = {**(settings.get("text_config") or {}), **settings}.get("tie_word_embeddings")
    # The CPU build packs a copy of a tied output layer as it starts, and no reload reaches that copy.
    if reloads and config.device == "cpu" and is_tied:
        raise UserError(
            f"On a CPU, vLLM never reloads the tied output layer of {source.name}. "
            "Use --inference.engine embedded, or train an adapter with --trainer.lora."
        )


def find_vllm() -> str:
    found = shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)
    if found is None:
        raise UserError(
            '--inference.engine is "vllm", but no vllm command is on PATH. '
            "Install vLLM, in an environment of its own if you like, and add its bin folder to PATH."
        )
    return found


def visible_gpus(indexes: list[int]) -> list[str]:
    """What CUDA calls these GPUs. A scheduler may have narrowed or reordered them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in indexes]
    names = [name.strip() for name in listed.split(",") if name.strip()]
    if beyond := [index for index in indexes if index >= len(names)]:
        raise UserError(
            f"--inference.gpus names GPU {beyond[0]}, but CUDA_VISIBLE_DEVICES lists {len(names)}. "
            "They are counted from 0 within that list."
        )
    return [names[index] for index in indexes]


def become(command: list[str], cache_gb: float | None = None) -> None:
    """In the child, whose watchdog then ends vLLM and its workers with the run."""
    chosen = json.loads(sys.stdin.readline() or "{}")
    if cache_gb is not None:
        # Given the cache's size, vLLM uses the share only to check that so much is free as it starts.
        size = int((chosen.get("cache_gb") or cache_gb) * 2**30)
        command = [*command, "--kv-cache-memory-bytes", str(size), "--gpu-memory-utilization", "0.05"]
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise UserError(f"Cannot run {command[0]}: {error.strerror}.") from None


def _program(
    command: list[str],
    environment: dict[str, str],
    port: int,
    cache_gb: float | None,
    settled: Future[InferenceConfig] | None,
) -> Program:
    key, arguments = secrets.token_urlsafe(32), {"command": command, "cache_gb": cache_gb}
    environment = environment | {"VLLM_API_KEY": key}
    return Program(port, key, f"{__name__}:become", arguments, environment, settled=settled)


def _flags(config: EngineConfig, adapters: Adapters | None) -> list[str]:
    # By default, logprobs ignore the temperature, and the model's generation config caps the length.
    flags = ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    flags += ["--max-num-seqs", str(config.max_sequences), "--disable-uvicorn-access-log"]
    if config.max_model_len:
        flags += ["--max-model-len", str(config.max_model_len)]
    if config.tensor_parallel > 1:
        flags += ["--tensor-parallel-size", str(config.tensor_parallel)]
        flags += ["--distributed-executor-backend", "mp"]
    if config.device == "cpu":
        flags += ["--dtype", config.dtype.replace("auto", "float32"), "--enforce-eager"]
    elif config.dtype != "auto":
        flags += ["--dtype", config.dtype]
    if adapters:
        rank = next((rank for rank in _LORA_RANKS if rank >= adapters.rank), adapters.rank)
        flags += ["--enable-lora", "--max-lora-rank", str(rank), "--max-loras", str(adapters.at_once)]
    return flags


def _places(config: EngineConfig) -> list[dict[str, str]]:
    if config.device == "cpu":
        cache = str(max(1, round(config.cache_limit_gb)))
        threads = {"OMP_NUM_THREADS": str(config.threads)} if config.threads else {}
        return [{"VLLM_CPU_KVCACHE_SPACE": cache, "VLLM_CPU_OMP_THREADS_BIND": "nobind", **threads}]
    gpus, size = visible_gpus(config.gpus), config.tensor_parallel
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[at : at + size])} for at in range(0, len(gpus), size)]


def _free_ports(count: int) -> list[int]:
    # All are open at once, so that no two are the same.
    sockets = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports
