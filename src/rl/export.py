"""A checkpoint's model as a folder to share."""

import tempfile
from pathlib import Path

import torch

from orchestrator.checkpoint.store import Checkpoint
from policy.loading import load_model
from policy.tokenizer import ChatTokenizer
from rl.lineage import read_lineage, write_model_card
from rlcore.errors import UserError


def export_model(checkpoint: Checkpoint, out: Path, dtype: str) -> None:
    source = checkpoint.path / "model"
    model = load_model(source, torch.device("cpu"))
    torch.nn.Module.to(model, getattr(torch, dtype))
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise UserError(f"Some weights are too large for {dtype}. Use --dtype bfloat16 or float32.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        staging = Path(scratch) / "model"
        model.save_pretrained(staging)
        ChatTokenizer.load(source).save(staging)
        write_model_card(staging, read_lineage(source))
        staging.rename(out)
