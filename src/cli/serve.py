"""`rl serve`: the embedded server on its own."""

import os
import signal
import socket
from typing import Annotated, Any

import typer

from ..core.config import ModelConfig
from ..core.errors import UserError
from ..core.memory import heavy_imports, tune_memory
from ..model.files.source import resolve_model
from ..server.config import InferenceConfig
from .settings.flags import parse_table
from .terminal import show


def _setting(key: str) -> Any:
    field = InferenceConfig.model_fields[key]
    default = "" if field.default is None else f" Default: {field.default}."
    return typer.Option(help=f"{field.description}{default}")


def serve(
    model_name: Annotated[str, typer.Option(help=ModelConfig.model_fields["name"].description)],
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[@FILE]...", help="The TOML files that --inference takes.")
    ] = None,
    revision: Annotated[
        str | None, typer.Option("--model.revision", help=ModelConfig.model_fields["revision"].description)
    ] = None,
    chat_template_kwargs: Annotated[
        str | None,
        typer.Option(
            "--chat-template-kwargs",
            "--model.chat-template-kwargs",
            metavar="JSON",
            help="Keywords for the chat template. A request's own go on top.",
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    device: Annotated[str | None, _setting("device")] = None,
    dtype: Annotated[str | None, _setting("dtype")] = None,
    threads: Annotated[int | None, _setting("threads")] = None,
    max_model_len: Annotated[int | None, _setting("max_model_len")] = None,
    max_sequences: Annotated[int | None, _setting("max_sequences")] = None,
    cache_gb: Annotated[float | None, _setting("cache_gb")] = None,
    ilql_beta: Annotated[float | None, _setting("ilql_beta")] = None,
) -> None:
    """Serve a model over OpenAI's API. Set RL_SERVER_TOKEN to let a run update its weights."""
    settings = {
        "device": device,
        "dtype": dtype,
        "threads": threads,
        "max-model-len": max_model_len,
        "max-sequences": max_sequences,
        "cache-gb": cache_gb,
        "ilql-beta": ilql_beta,
    }
    flags = [f"--{key}={value}" for key, value in settings.items() if value is not None]
    config = parse_table(InferenceConfig, [*(files or []), *flags])
    if not model_name:
        raise UserError("--model-name is empty.")
    given = {"name": model_name, "revision": revision, "chat-template-kwargs": chat_template_kwargs}
    model = parse_table(
        ModelConfig, [f"--{key}={value}" for key, value in given.items() if value is not None]
    )
    with _listen(host, port) as sock:
        source = resolve_model(model)
        # A script's background job inherits SIGINT as ignored. It would stop us all the same, with status 0.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tune_memory()
        with heavy_imports():
            from ..server.app import create_app
            from ..server.app import serve as serve_app

        app = create_app(
            source,
            config,
            token=os.environ.get("RL_SERVER_TOKEN"),
            template_kwargs=model.chat_template_kwargs,
        )
        address = f"[{host}]" if ":" in host else host
        show(f"Serving {source.name} at http://{address}:{sock.getsockname()[1]}/v1")
        serve_app(app, sock, handle_signals=True)


def _listen(host: str, port: int) -> socket.socket:
    if not host:
        raise UserError("--host is empty. To listen on every address, give 0.0.0.0.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise UserError(
            f"Cannot listen on {host}, port {port}: {reason}. Change --host or --port."
        ) from error
