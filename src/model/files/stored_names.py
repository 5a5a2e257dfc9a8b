"""From a model's tensors to those of the files that it came in, which may rename, join or split them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from .shards import layer_of


class StoredNames:
    def __init__(self, model: PreTrainedModel, stored: Iterable[str]) -> None:
        """Follows each stored name as loading does, because not every renaming can be run backwards."""
        self._model = model
        self.renamed: dict[str, list[str]] = defaultdict(list)
        """For each tensor that is stored as it is. Some files hold a tied one under both of its names."""
        self.unused: list[str] = []
        """What the model does not load, such as a vision tower, or layers that predict further tokens."""
        rules, state = get_model_conversion_mapping(model), model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        for name in sorted(stored):
            own, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
            if own not in state and name in state:
                own, converter = name, None
            if own not in state:
                self.unused.append(name)
            elif converter is None:
                self.renamed[first_names[id(state[own])]].append(name)

    def convert(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """`tensors` are whole layers of a model that was loaded. Only one layer is copied at a time."""
        for names in by_layer(tensors):
            yield from ((stored, tensors[name]) for name in names for stored in self.renamed.get(name, ()))
            if others := {name: tensors[name] for name in names if name not in self.renamed}:
                yield from revert_weight_conversion(self._model, others).items()


def by_layer(names: Iterable[str]) -> list[list[str]]:
    layers = defaultdict(list)
    for name in names:
        layers[layer_of(name)].append(name)
    return list(layers.values())
