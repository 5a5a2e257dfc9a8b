"""The servers that a run samples from: starting its own, and connecting to them or to the user's."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from ..core.disk import writing
from ..core.errors import RunError, UserError
from ..model.files.source import ModelSource, quantisation_of
from ..orchestrator.clients.config import ClientConfig
from ..server.config import InferenceConfig
from ..server.process import ServerProcess, embedded_program
from ..server.vllm import Adapters, check_vllm_model, find_vllm, visible_gpus, vllm_programs
from .config import RunConfig
from .folder import RunFolder
from .ranks import count_workers

if TYPE_CHECKING:
    from ..orchestrator.clients.client import InferenceClient, ServerInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Serving:
    config: ClientConfig
    source: ModelSource
    processes: tuple[ServerProcess, ...]

    def client(self) -> "InferenceClient":
        from ..orchestrator.clients.client import InferenceClient
        from ..orchestrator.clients.discovery import Address

        addresses = [Address(each.base_url, each.token, each.death_notice) for each in self.processes]
        addresses += [Address(url, self.config.read_key()) for url in self.config.base_urls]
        return InferenceClient(self.config, addresses, model=self.source.name)

    async def connect(self, client: "InferenceClient") -> "ServerInfo":
        if self.config.base_urls:
            logger.info("Waiting for %s.", ", ".join(self.config.base_urls))
        try:
            served = await client.connect()
        except RunError:
            if refusal := next((each.refusal for each in self.processes if each.refusal), None):
                raise UserError(refusal) from None
            raise
        for replica in client.replicas:
            if replica.card.model != self.source.name:
                logger.info(
                    "The server at %s calls its model %s. It gets the weights of %s, and keeps its own "
                    "config and end tokens.",
                    *(replica.address.base_url, replica.card.model, self.source.name),
                )
        return served

    def stop(self) -> None:
        """A server that the user started is left alone."""
        for process in self.processes:
            process.stop()


def check_serving(config: RunConfig) -> None:
    client, inference = config.orchestrator.client, config.inference
    if client.base_url:
        client.read_key()
    elif client.server_type != "auto":
        raise UserError("--orchestrator.client.server-type describes base_url, which is not set.")
    elif inference.engine == "vllm":
        if vllm_shares_gpus(config) and config.batches_ahead:
            raise UserError(
                "vLLM is on the trainer's GPU, and sleeps while it trains, so it cannot sample ahead. "
                "Pass --async-level 0, or give it other GPUs with --inference.gpus."
            )
        visible_gpus(_vllm_gpus(config))
        find_vllm()


def vllm_shares_gpus(config: RunConfig) -> bool:
    """Whether the run starts vLLM on a GPU of the trainer's, so that the two must take turns."""
    return config.needs_server and not set(_vllm_gpus(config)).isdisjoint(_trainer_gpus(config))


def _trainer_gpus(config: RunConfig) -> list[int]:
    """On this host."""
    first = int(config.trainer.device.partition(":")[2] or 0)
    return [] if config.trainer.device == "cpu" else list(range(first, first + count_workers(config)[1]))


def _vllm_gpus(config: RunConfig) -> list[int]:
    inference = config.inference
    if inference.engine != "vllm" or inference.device == "cpu":
        return []
    if not (gpus := inference.gpus or _trainer_gpus(config)):
        raise UserError("The trainer has no GPU to share with vLLM. Name some with --inference.gpus.")
    if len(gpus) % inference.tensor_parallel:
        raise UserError(
            f"vLLM shares the trainer's GPUs, and their number, {len(gpus)}, is no multiple of "
            "--inference.tensor-parallel."
        )
    return gpus


@contextmanager
def start_serving(
    config: RunConfig,
    source: ModelSource,
    threads: int | None,
    *,
    trains: bool = True,
    settled: Future[InferenceConfig] | None = None,
) -> Iterator[Serving]:
    """Given `settled`, a server waits for the launch's choices before it loads the model."""
    client, inference = config.orchestrator.client, config.inference.model_copy(update={"threads": threads})
    # Half the client's patience, so that a restart comes before requests give up.
    patience = min(client.connect_timeout, max(client.timeout, 120.0)) / 2
    with ExitStack() as cleanup:
        if client.base_url:
            programs = []
        elif inference.engine == "vllm":
            check_vllm_model(source, inference, reloads=trains and config.trainer.lora is None)
            # It would reserve memory for the model's whole context, and is silent for minutes as it starts.
            length = inference.max_model_len or _longest_sequence(config, source)
            inference = inference.model_copy(update={"max_model_len": length, "gpus": _vllm_gpus(config)})
            sleeps, patience = trains and vllm_shares_gpus(config), client.connect_timeout
            scratch = RunFolder(config.output_dir).scratch
            plain = cleanup.enter_context(_plain(source, scratch)) if trains else source
            programs = vllm_programs(plain, inference, _adapters(config), sleeps=sleeps, settled=settled)
            logger.info("Starting vLLM, which may take minutes.")
        else:
            programs = [embedded_program(source, inference, settled)]
        processes = []
        for program in programs:
            processes.append(ServerProcess(program, client.max_restarts, patience))
            cleanup.callback(processes[-1].stop)
        yield Serving(client, source, tuple(processes))


@contextmanager
def _plain(source: ModelSource, scratch: Path) -> Iterator[ModelSource]:
    """vLLM would keep a quantisation, and could then take none of the trainer's weights."""
    if not quantisation_of(source.path):
        yield source
        return
    from .export import write_plain

    scratch.mkdir(exist_ok=True)
    with TemporaryDirectory(prefix="rl-plain-", dir=scratch) as name:
        logger.info("Writing a plain copy of %s for vLLM, in %s.", source.name, name)
        with writing(folder := Path(name).resolve()):
            write_plain(source.path, folder, "bfloat16")
        yield replace(source, path=folder)


def _longest_sequence(config: RunConfig, source: ModelSource) -> int:
    from ..model.tokenizer import load_tokenizer

    seq_len = config.orchestrator.seq_len
    return min(seq_len, load_tokenizer(source.path).context_length or seq_len)


def _adapters(config: RunConfig) -> Adapters | None:
    lora = config.trainer.lora
    return Adapters(lora.rank, config.async_level + 3 if config.is_streaming else 1) if lora else None
