"""Loading a Hugging Face causal language model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging as transformers_logging

from ..core.errors import UserError, first_line
from .adapter_files import StoredAdapter
from .source import adapter_base, is_adapter


def load_model(path: Path, device: torch.device | str) -> PreTrainedModel:
    """The model in `path`, in full precision and evaluation mode. No code of the model's own is run.

    An adapter's folder gives its base model, with the adapter merged in.
    """
    adapter = StoredAdapter.read(path) if is_adapter(path) else None
    model = _from_pretrained(path if adapter is None else adapter_base(path).path)
    _remove_shortcuts(model)
    if adapter is not None:
        adapter.merge_into(model)
    for parameter in model.parameters():
        # A tensor that is mapped from its file changes with the file, and its alignment changes
        # how some kernels round.
        mapped = not parameter.untyped_storage().resizable()
        parameter.data = parameter.data.to(device, copy=mapped)
    torch.nn.Module.to(model, device).eval()
    return model


def empty_model(path: Path) -> PreTrainedModel:
    """The model in `path` from its config alone: its weights have shapes, and take no memory."""
    path = adapter_base(path).path if is_adapter(path) else path
    try:
        with quiet_transformers(), torch.device("meta"):
            config = AutoConfig.from_pretrained(path, trust_remote_code=False, local_files_only=True)
            model: PreTrainedModel = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
    except Exception as error:
        raise UserError(f"Cannot load {path} as a causal language model: {first_line(error)}") from error
    return model


def _from_pretrained(path: Path) -> PreTrainedModel:
    try:
        with quiet_transformers():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                path,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except Exception as error:
        raise UserError(f"Cannot load {path} as a causal language model: {first_line(error)}") from error
    model: PreTrainedModel = loaded[0]
    # transformers would fill these with random numbers and carry on.
    if missing := sorted(loaded[1]["missing_keys"]):
        raise UserError(f"{path} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    if mismatched := sorted(loaded[1]["mismatched_keys"]):
        raise UserError(f"The shape of {mismatched[0][0]} in {path} is not what its config.json says.")
    return model


def _remove_shortcuts(model: PreTrainedModel) -> None:
    config: Any = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default kernel leaves the cap out.
    if getattr(config, "rescale_every", 0):
        config.rescale_every = 0  # RWKV would rescale its weights in place, to suit half precision.


@contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    if bars:
        transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()
