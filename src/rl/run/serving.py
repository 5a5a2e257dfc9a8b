"""The server that a run samples from: starting the embedded one, and connecting to it or to the user's."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.client_config import ClientConfig
from policy.source import ModelSource
from rl.config import RunConfig
from rl.server_process import ServerProcess, embedded_server
from rlcore.errors import RunError, UserError

if TYPE_CHECKING:
    from orchestrator.client import InferenceClient, ServerInfo

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Serving:
    config: ClientConfig
    source: ModelSource
    process: ServerProcess | None

    def client(self) -> "InferenceClient":
        from orchestrator.client import InferenceClient

        process = self.process
        return InferenceClient(
            self.config,
            base_url=process.base_url if process else str(self.config.base_url),
            token=process.token if process else os.environ.get(self.config.api_key_var),
            model=self.source.name,
            death_notice=process.death_notice if process else lambda: None,
        )

    async def connect(self, client: "InferenceClient") -> "ServerInfo":
        if self.process is None:
            logger.info("Waiting for the server at %s.", self.config.base_url)
        try:
            return await client.connect()
        except RunError:
            if self.process and self.process.refusal:
                raise UserError(self.process.refusal) from None
            raise

    def stop(self) -> None:
        """A server that the user started is left alone."""
        if self.process is not None:
            self.process.stop()


def check_serving(config: RunConfig) -> None:
    client = config.orchestrator.client
    if client.base_url and not os.environ.get(client.api_key_var):
        raise UserError(
            f"The server at {client.base_url} takes weights only with its token. "
            f"Set {client.api_key_var} to the value that the server was started with."
        )


@contextmanager
def start_serving(config: RunConfig, source: ModelSource, threads: int | None) -> Iterator[Serving]:
    client = config.orchestrator.client
    if client.base_url:
        yield Serving(client, source, None)
        return
    inference = config.inference.model_copy(update={"threads": threads})
    # Half the client's patience, so that a restart comes before requests give up.
    patience = min(client.connect_timeout, max(client.timeout, 120.0)) / 2
    with embedded_server(source, inference, max_restarts=client.max_restarts, patience=patience) as process:
        yield Serving(client, source, process)
