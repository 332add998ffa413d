"""Matches each of an adapter's tensors with the model's parameter that it changes, and checks its shape."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from quantshard.architectures import is_transposed
from quantshard.cli.merge import adapter_config, lazy, weight_updates
from quantshard.errors import CommandError
from quantshard.mapping.key_map import PER_EXPERT, ExpertPlace, KeyMap

PEFT_PREFIX = "base_model.model."
_LORA_KEY = re.compile(r"(.*?)((?:\.base_layer)*)(?:\.token_adapter)?\.((?:lora|trainable_tokens)_.*)")
"""The key of a peft layer's tensor: the module's path, one `.base_layer` for each outer layer, and the name."""
_WRAPPER_NAMES = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.)")

Tensors = Mapping[str, lazy.FileTensor]


class NoMatchError(CommandError):
    """An adapter's tensor has no place in the model. The adapter may have been trained on another class."""

    def __init__(self, key_map: KeyMap, key: str) -> None:
        super().__init__(
            f"the adapter's {key} matches nothing in {type(key_map.model).__name__}. Is this the base that it was "
            "trained on? A new head needs a task_type in its config."
        )


class _PeftLayer(NamedTuple):
    """One of peft's layers around a module. `target_parameters` nests them, one for each parameter."""

    path: str
    depth: int
    """0 for the outermost."""
    tensors: dict[str, tuple[str, lazy.FileTensor]]
    """The (key, tensor) of those not yet taken, by names such as `lora_A`."""

    def take(self, name: str, shape: Sequence[int]) -> lazy.FileTensor:
        """Remove and return a tensor, which must have this shape."""
        if name not in self.tensors:
            raise CommandError(f"the adapter has no {name} for {self.path}")
        return check_shape(*self.tensors.pop(name), shape)


def check_shape(key: str, tensor: lazy.FileTensor, expected: Sequence[int]) -> lazy.FileTensor:
    """Return the adapter's `tensor` if it has the expected shape."""
    if (shape := tuple(tensor.shape)) != tuple(expected):
        why = "It was saved without being gathered." if 0 in shape else "Is this the base that it was trained on?"
        raise CommandError(f"the adapter's {key} has shape {shape}, but the model needs {tuple(expected)}. {why}")
    return tensor


def full_weights(key_map: KeyMap, tensors: Tensors) -> tuple[Tensors, Tensors]:
    """The weights that the adapter has in full, by the model's keys.

    The first result has those that replace the base's, and the second the frozen originals of `modules_to_save`.
    """
    saved, originals = dict[str, lazy.FileTensor](), dict[str, lazy.FileTensor]()
    for key, tensor in tensors.items():
        if not _LORA_KEY.fullmatch(key):
            plain_key = _WRAPPER_NAMES.sub("", key.removeprefix(PEFT_PREFIX))
            model_key = plain_key if plain_key in key_map.empty else key_map.target(plain_key).key
            if model_key not in key_map.empty or (model_key != plain_key and key_map.target(plain_key).converter):
                raise NoMatchError(key_map, key)
            (originals if ".original_module." in key else saved)[model_key] = tensor
    return saved, originals


class AdapterUpdates:
    """The updates that an adapter's LoRA layers and trainable tokens make to a model's parameters."""

    def __init__(self, key_map: KeyMap, config: adapter_config.AdapterConfig, tensors: Tensors) -> None:
        self._key_map, self._config = key_map, config
        self.by_key: dict[str, list[weight_updates.Update]] = defaultdict(list)
        self.tokens: dict[str, list[int]] = {}
        """The trained rows of each embedding, by its key."""
        self._per_expert: dict[str, dict[int, weight_updates.Update]] = defaultdict(dict)
        """The `updates` argument of `merge_per_expert`, by the stack's key."""
        layers = defaultdict[tuple[str, int], dict[str, tuple[str, lazy.FileTensor]]](dict)
        for key, tensor in tensors.items():
            match = _LORA_KEY.fullmatch(key.removeprefix(PEFT_PREFIX))
            if match and match[3] != "trainable_tokens_original":
                path = _WRAPPER_NAMES.sub("", f"{match[1]}.")[:-1]
                layers[path, match[2].count(".")][match[3].removesuffix(".weight")] = key, tensor
        for (path, depth), untaken in layers.items():
            self._add(_PeftLayer(path, depth, untaken))
            for key, _ in untaken.values():
                raise NoMatchError(key_map, key)

    def lacks_expert(self, key: str) -> bool:
        """Whether the adapter has LoRAs for single experts, but none for the one with this key in the base."""
        found = self._find_expert(key) if self._per_expert else None
        return found is not None and found[1] not in self._per_expert.get(found[0].key, ())

    def _find_expert(self, key: str) -> tuple[ExpertPlace, int] | None:
        """For a key such as `experts.3.up_proj.weight`: its stack, and its position in `lazy.split_experts`."""
        match = PER_EXPERT.fullmatch(key)
        if match and (place := self._key_map.expert_place(match[1], match[3])) and place.key in self._key_map.empty:
            return place, int(match[2]) * place.projections + place.position
        return None

    def _add(self, layer: _PeftLayer) -> None:
        """Take the layer's tensors and record its updates. Tensors that fit nothing are left in the layer."""
        key_map, config = self._key_map, self._config
        path = key_map.module_path(layer.path) or key_map.module_path(
            key_map.renamed(f"{layer.path}.weight").removesuffix(".weight")
        )
        if path is None:
            return self._add_to_expert(layer)
        module, key = key_map.modules[path], f"{path}.weight"
        targeted = [name for name in module._parameters if config.matches("target_parameters", f"{layer.path}.{name}")]
        if isinstance(module, nn.MultiheadAttention) or getattr(module, "groups", 1) != 1:
            raise CommandError(f"LoRA on {path}, a {type(module).__name__} of this kind, cannot be merged")
        if layer.depth < len(targeted):
            name = targeted[-1 - layer.depth]  # The last parameter has the outermost layer.
            self.by_key[f"{path}.{name}"].append(self._parameter_update(layer, module, name))
        elif layer.depth or key not in key_map.empty:
            return None
        elif "trainable_tokens_delta" in layer.tensors:
            self._add_tokens(layer, key)
        elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            lora = self._take_lora(layer, *module.weight.shape)
            self.by_key[key].append(functools.partial(weight_updates.merge_convolution, lora))
        elif module.weight.ndim == 2:
            transposed = is_transposed(module) or isinstance(module, nn.Embedding)  # An embedding is (in, out).
            lora = self._take_lora(layer, *module.weight.shape[:: -1 if transposed else 1])
            is_linear = is_transposed(module) or isinstance(module, nn.Linear)
            self.by_key[key].append(weight_updates.MatrixUpdate(lora, transposed, rounds_delta=not is_linear))
        if "lora_B.bias" in layer.tensors and f"{path}.bias" in key_map.empty:
            bias, scaling = layer.take("lora_B.bias", module.bias.shape), config.scaling(layer.path)
            self.by_key[f"{path}.bias"].append(functools.partial(weight_updates.add_bias, bias, scaling))

    def _take_lora(self, layer: _PeftLayer, outputs: int, inputs: int, *kernel: int) -> weight_updates.Lora:
        """Take the tensors of a LoRA on a linear layer, an embedding or, with `kernel`, a convolution."""
        rank, ones = self._config.rank(layer.path), [1] * len(kernel)
        prefix = "lora_embedding" if "lora_embedding_A" in layer.tensors and not kernel else "lora"
        magnitude_shape = (1, outputs, *ones) if kernel else (outputs,)
        return weight_updates.Lora(
            layer.take(f"{prefix}_A", (rank, inputs, *kernel)),
            layer.take(f"{prefix}_B", (outputs, rank, *ones)),
            self._config.scaling(layer.path),
            layer.take("lora_magnitude_vector", magnitude_shape) if self._config.get("use_dora") else None,
        )

    def _parameter_update(self, layer: _PeftLayer, module: nn.Module, name: str) -> weight_updates.Update:
        """The update of a matrix or a stack that `target_parameters` names."""
        shape, key = module._parameters[name].shape, f"{layer.path}.{name}"
        transposed = len(shape) > 2 and self._config.treats_stack_as_transposed(module)
        outputs, inputs = shape[-2:][:: -1 if transposed else 1]
        rank = self._config.rank(key) * (shape[0] if len(shape) > 2 else 1)
        factors = layer.take("lora_A", (rank, inputs)), layer.take("lora_B", (outputs, rank))
        lora = weight_updates.Lora(*factors, self._config.scaling(key), magnitude=None)
        return weight_updates.MatrixUpdate(lora, transposed, rounds_delta=True)

    def _add_to_expert(self, layer: _PeftLayer) -> None:
        """Record a LoRA on one expert's projection, which this model keeps in a stack."""
        if not (found := self._find_expert(key := f"{layer.path}.weight")):
            return
        place, index = found
        transposed = is_transposed(self._key_map.modules[place.key.rpartition(".")[0]])
        experts, *shape = self._key_map.empty[place.key].shape
        outputs, inputs = reversed(shape) if transposed else shape
        if index < experts * place.projections:
            if not (updates := self._per_expert[place.key]):
                update = functools.partial(weight_updates.merge_per_expert, updates, place.projections, transposed)
                self.by_key[place.key].append(update)
            lora = self._take_lora(layer, outputs // place.projections, inputs)
            # Where transformers has a converter, peft loads this as a `target_parameters` LoRA, and rounds like one.
            updates[index] = weight_updates.MatrixUpdate(lora, False, self._key_map.target(key).converter is not None)

    def _add_tokens(self, layer: _PeftLayer, key: str) -> None:
        count, width = self._key_map.empty[key].shape
        if tokens := self._config.token_indices(layer.path):
            if not 0 <= min(tokens) <= max(tokens) < count:
                raise CommandError(f"the adapter trains tokens {min(tokens)} to {max(tokens)}, but {key} has {count}")
            rows = layer.take("trainable_tokens_delta", (len(tokens), width))
            self.by_key[key].append(functools.partial(weight_updates.set_rows, tokens, rows))
            self.tokens[key] = tokens
