"""Gives each quantized parameter its `Packing`, or refuses it. `plan` and the load both decide here."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from quantshard.architectures import is_experts, is_packable_linear, is_transposed
from quantshard.checkpoint import Stored, StoredTensor, bytes_of, is_one_byte, unstack
from quantshard.errors import UnsupportedSetupError
from quantshard.formats import FLOATS, Format, NotCoveredError, Packing, Parts, Settings, Site, stack_packing
from quantshard.mapping.key_map import KeyMap
from quantshard.mapping.stored_weights import StoredMatrix, StoredWeight, expected_weights


class Packed(NamedTuple):
    weight: StoredWeight
    packing: Packing
    tensors: Stored
    """The stored tensors by the packing's suffixes, or the 16-bit `weight` that is to be quantized."""

    def checkpoint_keys(self) -> dict[str, str | list[str]]:
        """For each of the checkpoint's keys, the packing's suffix. A list has one for each expert's slice."""
        weight, found = self.weight, dict[str, str | list[str]]()
        for number, matrix in enumerate(weight.matrices):
            expert, position = divmod(number, len(weight.projections) or 1)
            for suffix, key in matrix.keys.items():
                if not weight.projections:
                    found[key] = weight.module_keys.get(suffix, suffix)
                    continue
                own = f"{weight.projections[position]}.{suffix}"
                if weight.is_stack and not weight.is_per_expert:
                    found[key] = [f"{each}.{own}" for each in range(weight.shape[0])]
                else:
                    found[key] = f"{expert}.{own}" if weight.is_stack else own
        return found


class Packer:
    """Lays out one model's weights in one format.

    Its methods raise `NotCoveredError` where transformers must load the checkpoint, `UnsupportedSetupError` where that
    would be wrong too, and `ValueError` for a tensor that contradicts the config.
    """

    def __init__(self, key_map: KeyMap, quant_format: Format, settings: Settings) -> None:
        self._key_map, self._format, self._settings = key_map, quant_format, settings
        self._tied = {key for pair in getattr(key_map.model, "all_tied_weights_keys", {}).items() for key in pair}

    def from_config(self, with_experts: bool) -> Iterator[Packed]:
        """Without a checkpoint: the weights that the config says are quantized."""
        for weight in self._selected(with_experts):
            key, is_stored = weight.matrices[0].key, not self._format.quantizes_on_load
            if is_stored and key.endswith("in_proj_weight"):  # Quantizers pass over torch's MultiheadAttention.
                continue
            if self._format.has_own_layers or self._can_pack(weight, key):
                yield Packed(weight, self._layout(weight, None), {})

    def from_quantized(self, weights: Iterable[StoredWeight]) -> Iterator[Packed]:
        """The checkpoint decides which weights are quantized, since configs often omit those left in 16 bits."""
        found = False
        for weight in weights:
            stored = (weight.matrices[0].keys[suffix] for suffix in self._marked(weight.matrices[0]))
            if weight.projections and any(self._format.is_quantized(each.tensors) for each in weight.matrices):
                weight.require_all()
                yield self._per_expert(weight) if weight.is_stack else self._joined(weight)
            elif (first := min(stored, default=None)) and self._can_pack(weight, first):
                tensors = weight.matrices[0].tensors
                by_part = {weight.module_keys.get(suffix, suffix): each for suffix, each in tensors.items()}
                yield Packed(weight, self._layout(weight, tensors), by_part)
            else:
                continue
            found = True
        for weight in () if found else self._selected(with_experts=False):
            raise ValueError(
                f"The config says that {weight.key} is in {self._format.name}, but the checkpoint has no such layer. "
                "If it is a 16-bit checkpoint, delete quantization_config from its config.json."
            )

    def from_unquantized(self, weights: Iterable[StoredWeight], with_experts: bool) -> Iterator[Packed]:
        """The weights of a 16-bit checkpoint that the format quantizes while loading."""
        selected = {weight.key for weight in self._selected(with_experts)}
        for weight in (each for each in weights if each.key in selected):
            weight.require_all()
            if weight.projections and not weight.is_per_expert:
                self._decline(weight.matrices[0].key, weight.module)
            source = weight.unquantized() if weight.projections else weight.matrices[0].tensors.get("weight")
            if source is not None and self._can_pack(weight, weight.matrices[0].key):
                if weight.transposed != is_transposed(weight.module):  # The format takes (out, in).
                    source = source.transposed() if isinstance(source, StoredTensor) else source.mT
                whole = replace(weight, transposed=is_transposed(weight.module), projections=[], is_per_expert=False)
                site = whole.site(whole.matrices[0], self._settings)
                parts = Parts(weight.key if weight.is_stack else site.names[0], {"weight": source}, site.experts)
                parts.take("weight", FLOATS, (site.outputs, site.inputs))
                yield Packed(weight, self._layout(whole, None), {"weight": source})

    def _selected(self, with_experts: bool) -> list[StoredWeight]:
        weights = [weight for weight in expected_weights(self._key_map) if with_experts or not weight.is_stack]
        sites = [weight.site(weight.matrices[0], self._settings) for weight in weights]
        chosen = set(map(id, self._format.select(self._key_map.model, sites)))
        return [weight for weight, site in zip(weights, sites, strict=True) if id(site) in chosen]

    def _marked(self, matrix: StoredMatrix) -> list[str]:
        return [suffix for suffix in matrix.keys if self._format.is_quantized({suffix: matrix.tensors[suffix]})]

    def _layout(self, weight: StoredWeight, tensors: Stored | None) -> Packing:
        packing = self._format.layout(weight.site(weight.matrices[0], self._settings), tensors)
        if not weight.is_stack:
            return packing
        usual = {part.suffix: weight.name + part.suffix.removeprefix("weight") for part in packing.parts}
        keys = usual if tensors is None else weight.module_keys
        return stack_packing.of_fused(packing, keys, weight.shape, weight.transposed)

    def _joined(self, weight: StoredWeight) -> Packed:
        packings, tensors = {}, dict[str, Any]()
        for name, matrix in zip(weight.projections, weight.matrices, strict=True):
            packings[name] = self._expert(weight.site(matrix, self._settings), matrix.tensors)
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in matrix.tensors.items()}
        return Packed(weight, stack_packing.of_projections(packings, weight.shape), tensors)

    def _per_expert(self, stack: StoredWeight) -> Packed:
        weight = stack if stack.is_per_expert else self._cut_by_expert(stack)
        experts = [dict[str, Packing]() for _ in range(weight.shape[0])]
        tensors, known = dict[str, Any](), dict[object, Any]()
        for number, matrix in enumerate(weight.matrices):
            (index, position), own = divmod(number, len(weight.projections)), matrix.tensors
            site, name = weight.site(matrix, self._settings), weight.projections[position]
            kind = self._format.scheme_name(site), *((suffix, each.dtype, each.shape) for suffix, each in own.items())
            packing, values = known.get(kind, (None, None))
            if packing is None or _read_values(packing, own) != values:  # Laying out each matrix would take seconds.
                packing = self._expert(site, own)
                known[kind] = packing, _read_values(packing, own)
            experts[index][name] = packing
            tensors |= {f"{index}.{name}.{suffix}": tensor for suffix, tensor in own.items()}
        return Packed(stack, stack_packing.of_experts(experts, weight.shape, weight.transposed), tensors)

    def _cut_by_expert(self, stack: StoredWeight) -> StoredWeight:
        """Slice a stack's fused tensors, which it has for each projection, so that a shard holds whole experts."""
        by_projection = []
        for matrix in stack.matrices:
            self._expert(stack.site(matrix, self._settings), matrix.tensors)  # Checks the tensors as they are stored.
            slices = zip(*map(unstack, matrix.tensors.values()), strict=True)
            by_projection.append(
                [matrix._replace(tensors=dict(zip(matrix.tensors, each, strict=True))) for each in slices]
            )
        matrices = [matrix for expert in zip(*by_projection, strict=True) for matrix in expert]
        return replace(stack, matrices=matrices, is_per_expert=True)

    def _expert(self, site: Site, tensors: Stored) -> Packing:
        if self._format.is_quantized(tensors):
            return self._format.layout(site, tensors)
        return stack_packing.unquantized(self._format, site, tensors)

    def _can_pack(self, weight: StoredWeight, stored_key: str) -> bool:
        """Whether the weight gets a packing. Raises if it is quantized and cannot have one.

        It is False for what the model has no use for, such as a layer that its config has cut off, or a tied head.
        """
        if weight.converted and weight.shape:
            self._decline(stored_key, weight.module)
        if weight.is_stack or (
            is_packable_linear(weight.module) and not weight.converted and weight.key not in self._tied
        ):
            return True
        (matrix,), empty = weight.matrices, self._key_map.empty
        for suffix in sorted(self._marked(matrix)):
            key = self._key_map.target(matrix.keys[suffix]).key
            is_cast = key in empty and is_one_byte(matrix.tensors[suffix]) and empty[key].is_floating_point()
            if is_cast or (key not in empty and weight.module is not None and suffix in self._format.marks):
                self._decline(matrix.keys[suffix], self._key_map.modules.get(key.rpartition(".")[0]))
        return False

    def _decline(self, key: str, module: object) -> NoReturn:
        name = self._format.name
        if not is_experts(module):
            raise NotCoveredError(f"{name} outside plain linear layers, as in {key},")
        if fault := self._format.stock_fault_with_experts(self._settings):
            raise UnsupportedSetupError(
                f"{key} belongs to experts that transformers reorders as it loads them. In {name} it {fault}. Load "
                "the 16-bit model in bitsandbytes' 4 bits, with apply_patches(quantize_experts=True)."
            )
        raise NotCoveredError(f"{name} for experts that transformers reorders, as in {key},")


def refuse_dequantizing(quant_format: Format, settings: Settings) -> None:
    """Raise `NotCoveredError` if the settings ask transformers to turn the weights into 16-bit ones."""
    if settings.get("dequantize") or settings.get("run_compressed") is False:
        raise NotCoveredError(f"{quant_format.name} with dequantize=True (which trainers add for full fine-tuning)")


def _read_values(packing: Packing, tensors: Stored) -> list[bytearray]:
    return [bytes_of(tensors[suffix]) for suffix in packing.read_suffixes]
