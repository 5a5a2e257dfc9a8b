"""Which quantisation a model's files are in, and whether it can be undone. This needs no torch."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from ...core.errors import UserError

METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "metal")
_PLAIN_TYPES = ("F64", "F32", "F16", "BF16")


class CannotUndo(UserError):
    def __init__(self, name: object, how: str) -> None:
        super().__init__(
            f"{name} is quantised {how}, which rl cannot undo. Name the model that it was made from. "
            f"The methods that rl can undo are {', '.join(METHODS)}."
        )


@dataclass(frozen=True)
class Quantisation:
    method: str
    bits: frozenset[int]
    """Of the integers that are packed into words."""
    blocks: frozenset[tuple[int, int]]
    """The rows and columns that share a scale. The last block of a matrix may be smaller."""

    @classmethod
    def of(cls, name: object, config: Mapping[str, Any], files: Iterable[Path]) -> Self | None:
        """None for plain weights."""
        text_config = config.get("text_config") or {}
        if not (settings := config.get("quantization_config") or text_config.get("quantization_config")):
            # Some programs describe their method in a file of their own.
            if weight := next(_coded_weights(files), None):
                raise CannotUndo(name, f"in a way that its config.json does not name (see {weight})")
            return None
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        if method not in METHODS:
            raise CannotUndo(name, f"with {method}" if method else "with a method that has no name")
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        if settings.get("transform_config") or sparsity != "dense":
            raise CannotUndo(name, f"with rotated or sparse {method}")
        groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        bits = [settings.get("bits"), *(each.get("num_bits") for each in groups if each.get("type") == "int")]
        blocks = [settings.get("weight_block_size"), *(each.get("block_structure") for each in groups)]
        blocks += [(1, size) for each in (settings, *groups) if (size := each.get("group_size"))]
        return cls(method, frozenset(filter(None, bits)), frozenset(map(tuple, filter(None, blocks))))


def _coded_weights(files: Iterable[Path]) -> Iterator[str]:
    for file in files:
        # Whoever reads a damaged file reports it.
        with suppress(OSError, SafetensorError), safe_open(file, "numpy") as opened:
            for name in opened.keys():  # noqa: SIM118 (not a dict)
                kind = opened.get_slice(name).get_dtype()
                if kind.startswith("F8") or (name.endswith("weight") and kind not in _PLAIN_TYPES):
                    yield name
