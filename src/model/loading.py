"""Loading a Hugging Face causal language model."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging as transformers_logging

from ..core.errors import UserError, first_line
from ..core.memory import drop_mapped_pages
from .files.adapter_files import StoredAdapter
from .files.dequantise import plain_tensors
from .files.shards import WHOLE, Share
from .files.source import adapter_base, is_adapter, quantisation_of, weight_files

_HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_BYTES_BETWEEN_DROPS = 32 << 20


def load_model(
    path: Path, device: torch.device | str, dtype: torch.dtype = torch.float32, share: Share = WHOLE
) -> PreTrainedModel:
    """The model in `path`, in evaluation mode. No code of the model's own is run.

    Its matrices are in `dtype`, and its vectors and buffers in float32. They go to `device` one at a time.
    An adapter's folder gives its base model, with the adapter merged in. A quantisation is undone, and the
    towers for images and sound are left out.
    """
    model = _load(path, device, dtype, share)
    _drop_towers(model)
    torch.nn.Module.to(model, device).eval()
    return model


def _load(path: Path, device: torch.device | str, dtype: torch.dtype, share: Share) -> PreTrainedModel:
    def keep(tensor: Tensor) -> Tensor:
        return share.copy(tensor, device, dtype if tensor.dim() > 1 else torch.float32)

    if is_adapter(path):
        adapter = StoredAdapter.read(path)
        # So that the sum is rounded only once.
        model = _load(adapter_base(path).path, "cpu", torch.float32, share)
        adapter.merge_into(model, keep)
    else:
        model = _from_pretrained(path, keep)
        _remove_shortcuts(model)
    return model


def empty_model(path: Path, *, with_towers: bool = False) -> PreTrainedModel:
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
    if not with_towers:
        _drop_towers(model)
    return model


def towers_of(model: torch.nn.Module) -> tuple[str, ...]:
    """How the names begin of the weights that were left out."""
    return getattr(model, "_dropped_towers", ())


def model_width(path: Path) -> int:
    return empty_model(path).get_input_embeddings().get_parameter("weight").shape[1]


def _from_pretrained(path: Path, keep: Callable[[Tensor], Tensor]) -> PreTrainedModel:
    load: Any = partial(AutoModelForCausalLM.from_pretrained, path, trust_remote_code=False)
    if quantisation_of(path):
        # transformers never learns of it, and so cannot keep it on a GPU that has kernels for it.
        empty = empty_model(path)
        for config in (empty.config, empty.config.get_text_config()):
            vars(config).pop("quantization_config", None)
        load = partial(type(empty).from_pretrained, None, config=empty.config, state_dict=plain_tensors(path))
    try:
        with quiet_transformers(), _one_at_a_time(weight_files(path), keep):
            loaded = load(
                dtype=torch.float32,
                use_safetensors=True,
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
    model.name_or_path = str(path)
    return model


@contextmanager
def _one_at_a_time(files: list[Path], keep: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace each parameter with what `keep` makes of it, as soon as transformers has put it in place.

    It must be a copy. A tensor that is mapped from its file changes with the file, and its alignment changes
    how some kernels round.
    """
    thread, stored_as, kept, read = threading.get_ident(), _half_type(files), WeakIdKeyDictionary(), 0

    def on_parameter(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        nonlocal read
        if threading.get_ident() != thread or parameter in kept:
            return
        if parameter.is_meta:
            # transformers then hands over the file's own pages, where a conversion would read them all.
            if stored_as and parameter.dim() > 1 and parameter.is_floating_point():
                parameter.data = parameter.data.to(stored_as)
            return
        read += parameter.nbytes
        parameter.data, kept[parameter] = keep(parameter.data), True
        if read > _BYTES_BETWEEN_DROPS:
            read = 0
            drop_mapped_pages(files)

    # Its threads would convert the whole model ahead of time.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    with register_module_parameter_registration_hook(on_parameter):
        yield


def _half_type(files: list[Path]) -> torch.dtype | None:
    """The 16-bit type of the files' numbers, if they all have the same."""
    found = set()
    for file in files:
        opened: Any = safe_open(file, "pt")
        found |= {opened.get_slice(name).get_dtype() for name in opened.keys()}  # noqa: SIM118 (not a dict)
    return _HALF_TYPES.get(found.pop()) if len(found) == 1 else None


def _drop_towers(model: PreTrainedModel) -> None:
    """Text never reaches them, and an optimizer would still keep state for them and decay them."""
    base, dropped = model.base_model, []
    if base is model or not hasattr(base, "language_model"):
        return
    for name, part in list(base.named_children()):
        # Gemma 3n embeds some token ids outside its language model.
        embeds_ids = not isinstance(part, PreTrainedModel) and any(
            isinstance(child, torch.nn.Embedding) for child in part.children()
        )
        if name != "language_model" and not embeds_ids and any(True for _ in part.parameters()):
            setattr(base, name, None)
            dropped.append(f"{model.base_model_prefix}.{name}.")
    vars(model)["_dropped_towers"] = tuple(dropped)


def _remove_shortcuts(model: PreTrainedModel) -> None:
    config: Any = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default kernel leaves the cap out.
    if getattr(config, "output_router_logits", False):
        config.output_router_logits = False  # Their loss is never used, and cannot take a tree's mask.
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
