"""Filling in what the user and the checkpoint have left open, from the model's config and the hardware."""

import torch

from ...model.devices import pick_device, pick_dtype
from ...model.loading import empty_model
from ...model.source import ModelSource
from ..config import RunConfig
from ..resume.choices import Choices, with_choices
from ..resume.plan import LaunchPlan


def settle(plan: LaunchPlan, source: ModelSource) -> RunConfig:
    """The plan's config, with nothing left open."""
    config, resume = plan.config, plan.resume
    kept: Choices = dict(resume.choices) if resume else {}
    if resume and resume.record.choices is None and pick_device(config.trainer.device).type == "cpu":
        kept.setdefault("trainer.dtype", "float32")  # That release did not note whether it had a GPU.
    width = empty_model(source.path).get_input_embeddings().get_parameter("weight").shape[1]

    def precision(device: str) -> str:
        return "float32" if pick_dtype("auto", pick_device(device), width) == torch.float32 else "bfloat16"

    fresh: Choices = {"trainer.dtype": precision(config.trainer.device)}
    if config.has_embedded_server:
        fresh["inference.dtype"] = precision(config.inference.device)
    return with_choices(config, fresh | kept)
