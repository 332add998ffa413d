"""Says for each of an adapter's tensors what it does to which of the model's. Every shape is checked here."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NoReturn

from torch import nn

from quantshard.architectures import is_transposed
from quantshard.cli.merge import edits
from quantshard.cli.merge.adapter_config import AdapterConfig
from quantshard.cli.merge.edits import Edit
from quantshard.cli.merge.lazy import Saved
from quantshard.errors import CommandError
from quantshard.mapping.key_map import PER_EXPERT, KeyMap

_OF_A_LAYER = re.compile(r"(.*?)((?:\.base_layer)*)(?:\.token_adapter)?\.((?:lora|trainable_tokens)_.*)")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.)")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class NoMatchError(CommandError):
    """The adapter may have been trained on another class."""


def _no_match(names: KeyMap, key: str) -> NoReturn:
    model = type(names.model).__name__
    question = "Is this the base that it was trained on? A new head needs a task_type in its config."
    raise NoMatchError(f"the adapter's {key} matches nothing in {model}. {question}")


class _Layer:
    """The tensors of one of peft's wrappers."""

    def __init__(self, path: str, depth: int) -> None:
        self.path, self.depth, self.tensors = path, depth, dict[str, tuple[str, Saved]]()

    def take(self, role: str, *shapes: Sequence[int]) -> Saved:
        if role not in self.tensors:
            raise CommandError(f"the adapter has no {role} for {self.path}")
        return check_shape(*self.tensors.pop(role), *shapes)


def check_shape(key: str, tensor: Saved, *shapes: Sequence[int]) -> Saved:
    if (shape := tuple(tensor.shape)) not in map(tuple, shapes):
        why = "It was saved without being gathered." if 0 in shape else "Is this the base that it was trained on?"
        raise CommandError(f"the adapter's {key} has shape {shape}, but the model needs {tuple(shapes[0])}. {why}")
    return tensor


def _own(key: str) -> str:
    return key.removeprefix("base_model.model.")


def whole_tensors(names: KeyMap, tensors: Mapping[str, Saved]) -> tuple[dict[str, Saved], dict[str, Saved]]:
    """By the model's keys: those that were saved with the adapter, and the frozen originals of `modules_to_save`."""
    saved, originals = dict[str, Saved](), dict[str, Saved]()
    for key, tensor in tensors.items():
        if not _OF_A_LAYER.fullmatch(key):
            own = _WRAPPERS.sub("", _own(key))
            target = own if own in names.empty else names.target(own).key
            if target not in names.empty or (target != own and names.target(own).converter):
                _no_match(names, key)
            (originals if ".original_module." in key else saved)[target] = tensor
    return saved, originals


class Edits:
    def __init__(self, names: KeyMap, config: AdapterConfig, tensors: Mapping[str, Saved]) -> None:
        self._names, self._config = names, config
        self.by_key: dict[str, list[Edit]] = defaultdict(list)
        self.tokens: dict[str, list[int]] = {}
        """The trained rows of embeddings."""
        self._by_expert: dict[str, edits.ByExpert] = {}
        layers: dict[tuple[str, int], _Layer] = {}
        for key, tensor in tensors.items():
            if (match := _OF_A_LAYER.fullmatch(_own(key))) and match[3] != "trainable_tokens_original":
                place = _WRAPPERS.sub("", f"{match[1]}.")[:-1], match[2].count(".")
                layers.setdefault(place, _Layer(*place)).tensors[match[3].removesuffix(".weight")] = key, tensor
        for layer in layers.values():
            self._add(layer)
            for key, _ in layer.tensors.values():
                _no_match(names, key)

    def lacks_expert(self, key: str) -> bool:
        """Whether the adapter has LoRAs for single experts, but none for the expert with this key in the base."""
        match = PER_EXPERT.fullmatch(key) if self._by_expert else None
        place = match and self._names.expert_place(match[1], match[3])
        if not (match and place and place[0] in self._names.empty):
            return False
        stack = self._by_expert.get(place[0])
        return stack is None or (int(match[2]), place[1]) not in stack.edits

    def _add(self, layer: _Layer) -> None:
        names = self._names
        path = names.module_path(layer.path) or names.module_path(
            names.renamed(f"{layer.path}.weight").removesuffix(".weight")
        )
        if path is None:
            return self._add_to_expert(layer)
        module = names.modules[path]
        targeted = [name for name in module._parameters if self._config.targets_parameter(f"{layer.path}.{name}")]
        if isinstance(module, nn.MultiheadAttention) or getattr(module, "groups", 1) != 1:
            raise CommandError(f"LoRA on {path}, a {type(module).__name__} of this kind, cannot be merged")
        if layer.depth < len(targeted):  # The last parameter's wrapper is the outermost.
            self._add_to_parameter(layer, path, targeted[-1 - layer.depth])
        elif layer.depth or f"{path}.weight" not in names.empty:
            return None
        elif "trainable_tokens_delta" in layer.tensors:
            self._add_tokens(layer, f"{path}.weight")
        elif isinstance(module, _CONVOLUTIONS):
            self._add_to_convolution(layer, path)
        else:
            self._add_to_matrix(layer, path)
        if "lora_B.bias" in layer.tensors and f"{path}.bias" in names.empty:
            bias = layer.take("lora_B.bias", module.bias.shape)
            self.by_key[f"{path}.bias"].append(
                functools.partial(edits.add_bias, bias, self._config.scaling(layer.path))
            )

    def _low_rank(self, layer: _Layer, shape: Sequence[int], has_inputs_first: bool, is_rounded: bool) -> Edit:
        outputs, inputs = reversed(shape) if has_inputs_first else shape
        rank, kind = self._config.rank(layer.path), "lora_embedding" if "lora_embedding_A" in layer.tensors else "lora"
        factors = layer.take(f"{kind}_A", (rank, inputs)), layer.take(f"{kind}_B", (outputs, rank))
        magnitude = layer.take("lora_magnitude_vector", (outputs,)) if self._config.get("use_dora") else None
        return edits.LowRank(*factors, self._config.scaling(layer.path), has_inputs_first, is_rounded, magnitude)

    def _add_to_matrix(self, layer: _Layer, path: str) -> None:
        module = self._names.modules[path]
        if module.weight.ndim == 2:
            is_conv1d, is_embedding = type(module).__name__ == "Conv1D", isinstance(module, nn.Embedding)
            is_rounded = not (is_conv1d or isinstance(module, nn.Linear))
            edit = self._low_rank(layer, module.weight.shape, is_conv1d or is_embedding, is_rounded)
            self.by_key[f"{path}.weight"].append(edit)

    def _add_to_parameter(self, layer: _Layer, path: str, name: str) -> None:
        module, own_key = self._names.modules[path], f"{layer.path}.{name}"
        *experts, outputs, inputs = module._parameters[name].shape
        inputs_first = bool(experts) and self._config.reads_stack_inputs_first(getattr(module, "is_transposed", False))
        outputs, inputs = (inputs, outputs) if inputs_first else (outputs, inputs)
        rank = self._config.rank(own_key) * (experts[0] if experts else 1)
        factors = layer.take("lora_A", (rank, inputs)), layer.take("lora_B", (outputs, rank))
        self.by_key[f"{path}.{name}"].append(
            edits.LowRank(*factors, self._config.scaling(own_key), inputs_first, True)
        )

    def _add_to_expert(self, layer: _Layer) -> None:
        match = PER_EXPERT.fullmatch(key := f"{layer.path}.weight")
        place = match and self._names.expert_place(match[1], match[3])
        if not (match and place and place[0] in self._names.empty):
            return
        (stack_key, index, count), expert = place, int(match[2])
        inputs_first = is_transposed(self._names.modules[stack_key.rpartition(".")[0]])
        experts, *shape = self._names.empty[stack_key].shape
        outputs, inputs = reversed(shape) if inputs_first else shape
        if expert < experts:
            if (stack := self._by_expert.get(stack_key)) is None:
                stack = self._by_expert[stack_key] = edits.ByExpert({}, count, inputs_first)
                self.by_key[stack_key].append(stack)
            is_rounded = self._names.target(key).converter is not None  # peft then makes it the stack's adapter.
            stack.edits[expert, index] = self._low_rank(layer, (outputs // count, inputs), False, is_rounded)

    def _add_to_convolution(self, layer: _Layer, path: str) -> None:
        outputs, *rest = self._names.modules[path].weight.shape
        rank, ones = self._config.rank(layer.path), [1] * (len(rest) - 1)
        factors = layer.take("lora_A", (rank, *rest)), layer.take("lora_B", (outputs, rank, *ones))
        magnitude = layer.take("lora_magnitude_vector", (1, outputs, *ones)) if self._config.get("use_dora") else None
        self.by_key[f"{path}.weight"].append(edits.Convolution(*factors, self._config.scaling(layer.path), magnitude))

    def _add_tokens(self, layer: _Layer, key: str) -> None:
        (count, width), indices = self._names.empty[key].shape, self._config.token_indices(layer.path)
        if indices:
            if not 0 <= min(indices) <= max(indices) < count:
                raise CommandError(
                    f"the adapter trains tokens {min(indices)} to {max(indices)}, but {key} has {count}"
                )
            rows = layer.take("trainable_tokens_delta", (len(indices), width))
            self.by_key[key].append(functools.partial(edits.set_rows, indices, rows))
            self.tokens[key] = indices
