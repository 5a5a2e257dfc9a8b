"""How each kind of server takes weights, and says which it holds."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ...model.files.source import is_adapter
from .connection import Connection, Json, NoResponse, RequestRejected

KINDS = ("rl", "vllm", "sglang")
"""Each gives its name as `owned_by` in /v1/models."""
_SLEEP_SECONDS = 10.0


@dataclass(frozen=True)
class Weights:
    """A published folder of weights or of a LoRA adapter, and the label under which servers hold it."""

    folder: Path
    label: str
    in_flight: bool = False
    """Whether they should reach the requests under way, and not wait for them."""

    @property
    def path(self) -> str:
        return str(self.folder.absolute())


class Dialect(ABC):
    pins: ClassVar[bool] = False
    """Whether a request names its weights. Such a server also takes an update whole or not at all."""
    keeps_old: ClassVar[bool] = False
    """Whether earlier weights stay, and may be read again from their folder, until they are unloaded."""
    advice: ClassVar[str]
    """What to do about a server that lacks the routes."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.is_asleep = False

    @abstractmethod
    async def labels(self) -> frozenset[str]:
        """The labels of the weights that the server holds now."""

    @abstractmethod
    async def load(self, weights: Weights) -> None:
        """One try. Running requests are never aborted."""

    async def unload(self, weights: Weights) -> None:
        raise NotImplementedError

    async def sleep(self) -> None:
        """Have the server give up its memory until the next `load`."""
        raise NotImplementedError

    def naming(self, weights: Weights) -> Json:
        """The fields that tie a request to `weights`."""
        return {}

    def means_other_weights(self, refusal: RequestRejected) -> bool:
        return False

    async def _fall_asleep(self, route: str) -> None:
        if not self.is_asleep:
            # First, since waking a server that is awake does no harm.
            self.is_asleep = True
            await self._connection.post(route)

    async def _label_at(self, route: str) -> frozenset[str]:
        return frozenset([str((await self._connection.get(route)).get("weight_version"))])

    async def _post_for_success(self, route: str, body: Json | None = None) -> None:
        answer = await self._connection.post(route, body)
        if not answer.get("success"):
            raise RequestRejected(200, route, str(answer.get("message") or "without success")[:300])


class OwnWeights(Dialect):
    pins = True
    advice = "Is it `rl serve`? See --orchestrator.client.server-type."

    async def labels(self) -> frozenset[str]:
        return await self._label_at("/health")

    async def load(self, weights: Weights) -> None:
        route = "/update_weights?mode=keep" if weights.in_flight else "/update_weights"
        await self._connection.post(route, {"path": weights.path, "version": weights.label})

    async def sleep(self) -> None:
        """Only memory depends on it, so the next request may find any fault."""
        with suppress(TimeoutError, NoResponse, RequestRejected):
            await asyncio.wait_for(self._connection.post("/sleep"), _SLEEP_SECONDS)

    def naming(self, weights: Weights) -> Json:
        return {"weight_version": weights.label}

    def means_other_weights(self, refusal: RequestRejected) -> bool:
        return refusal.status == 409


class VllmWeights(Dialect):
    advice = "Start vLLM with VLLM_SERVER_DEV_MODE=1."

    async def labels(self) -> frozenset[str]:
        return await self._label_at("/weight_info")

    async def load(self, weights: Weights) -> None:
        post = self._connection.post
        # Asleep, it is paused, and stays so until its cache is back too.
        await post("/wake_up?tags=weights" if self.is_asleep else "/pause?mode=keep")
        await post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": weights.path}})
        if not self.is_asleep:
            # A reload leaves the cache as it was. Running requests compute their prefixes again.
            await self._post_for_success("/reset_prefix_cache?reset_running_requests=true")
        await post("/update_weight_version", {"new_version": weights.label})
        # Never in a `finally`: after a failed reload, the next token kills the server.
        await post("/wake_up" if self.is_asleep else "/resume")
        self.is_asleep = False

    async def sleep(self) -> None:
        """This level keeps no copy of the weights, which the next version replaces anyway."""
        await self._fall_asleep("/sleep?level=2")


class SglangWeights(Dialect):
    advice = "Use SGLang 1.0 or later."

    async def labels(self) -> frozenset[str]:
        return await self._label_at("/model_info")

    async def load(self, weights: Weights) -> None:
        # Without the pause, the update would wait for every running request.
        await self._connection.post("/pause_generation", {"mode": "retract"})
        update = {"model_path": weights.path, "weight_version": weights.label}
        await self._post_for_success("/update_weights_from_disk", update)
        await self._connection.post("/continue_generation")


class _AdapterDialect(Dialect):
    """Each version is an adapter with a name of its own, so that no cached prefix serves two."""

    pins = keeps_old = True
    _prefix: ClassVar[str]

    async def labels(self) -> frozenset[str]:
        cards = (await self._connection.get("/v1/models")).get("data") or ()
        return frozenset(card["id"] for card in cards if card.get("parent"))

    async def load(self, weights: Weights) -> None:
        adapter = {"lora_name": weights.label, "lora_path": weights.path}
        await self._connection.post(f"{self._prefix}/load_lora_adapter", adapter)

    async def unload(self, weights: Weights) -> None:
        await self._connection.post(f"{self._prefix}/unload_lora_adapter", {"lora_name": weights.label})


class VllmAdapters(_AdapterDialect):
    advice = (
        "For LoRA, start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, "
        "and a --max-lora-rank of at least the adapter's."
    )
    _prefix = "/v1"

    async def load(self, weights: Weights) -> None:
        if self.is_asleep:
            await self._connection.post("/wake_up")
            self.is_asleep = False
        await super().load(weights)

    async def unload(self, weights: Weights) -> None:
        if not self.is_asleep:  # Asleep, it is the run's own, and about to end with it.
            await super().unload(weights)

    async def sleep(self) -> None:
        """This level keeps the base model in the host's memory."""
        await self._fall_asleep("/sleep?level=1")

    def naming(self, weights: Weights) -> Json:
        return {"model": weights.label}

    def means_other_weights(self, refusal: RequestRejected) -> bool:
        return refusal.status == 404


class SglangAdapters(_AdapterDialect):
    advice = (
        "For LoRA, start SGLang with --enable-lora, --lora-target-modules all, "
        "and a --max-lora-rank of at least the adapter's."
    )
    _prefix = ""

    def naming(self, weights: Weights) -> Json:
        return {"lora_path": weights.label}

    def means_other_weights(self, refusal: RequestRejected) -> bool:
        return refusal.status == 400 and "never been loaded" in str(refusal)


def dialect_for(kind: str, weights: Weights, connection: Connection) -> Dialect:
    adapter = is_adapter(weights.folder)
    if kind == "vllm":
        return VllmAdapters(connection) if adapter else VllmWeights(connection)
    if kind == "sglang":
        return SglangAdapters(connection) if adapter else SglangWeights(connection)
    return OwnWeights(connection)
