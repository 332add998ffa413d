"""Finds, among a checkpoint's keys, the tensors of each linear layer that a `LayerFormat` packs."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from quantshard import core, errors
from quantshard.loading.model_keys import ModelKeys


class Found(NamedTuple):
    site: core.Site
    stored: core.Stored


class Keys:
    def __init__(self, names: ModelKeys, weights: core.LayerFormat, tensors: core.Stored):
        self._names, self._model, self._weights = names, names.model, weights
        self._empty, self._modules = names.empty, names.modules
        self._tied = {key for pair in names.model.all_tied_weights_keys.items() for key in pair}
        self._by_path: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, tensor in tensors.items():
            path, _, suffix = key.rpartition(".")
            self._by_path[path][suffix] = tensor

    def packed(self, settings: core.Settings) -> list[Found]:
        """The checkpoint decides: configs often omit layers that were left in 16 bits."""
        found = []
        for path, stored in self._by_path.items():
            if marked := [key for key, tensor in stored.items() if self._weights.is_quantized({key: tensor})]:
                if site := self._site(path, settings, min(marked)):
                    found.append(Found(site, self._without_bias(site, stored)))
                else:
                    self._refuse_others(path, marked)
        return found

    def to_pack(self, settings: core.Settings) -> list[Found]:
        """The layers of a 16-bit checkpoint that the format quantizes."""
        expected = self._weights.expected(self._model, core.linear_sites(self._model, settings))
        sites, found = {f"{site.names[-1]}.weight": site for site in expected}, []
        for path, stored in self._by_path.items():
            key, is_converted = self._rename(f"{path}.weight")
            if "weight" in stored and (site := sites.get(key)) and key not in self._tied:
                if is_converted:
                    raise core.NotCoveredError(f"{self._weights.name} for {path}.weight, which transformers converts,")
                found.append(Found(site._replace(names=(path, *site.names)), {"weight": stored["weight"]}))
        return found

    def unused(self) -> dict[str, tuple[nn.Module, str]]:
        """Where each tensor belongs that is outside the packed layers, and that only quantized activations use."""
        places = {}
        for path, stored in self._by_path.items():
            for suffix in stored.keys() & self._weights.unused:
                module = self._module_at(path)
                if module is not None and not hasattr(module, suffix) and not isinstance(module, nn.Linear):
                    places[f"{path}.{suffix}"] = module, suffix
        return places

    def _rename(self, key: str) -> tuple[str, bool]:
        """The model's key, and whether transformers changes the values on the way."""
        target = self._names.target(key)
        return target.key, target.converter is not None

    def _module_at(self, path: str) -> nn.Module | None:
        own_path = self._names.module_path(self._rename(f"{path}.weight")[0].rpartition(".")[0])
        return None if own_path is None else self._modules[own_path]

    def _site(self, path: str, settings: core.Settings, mark: str) -> core.Site | None:
        key, is_converted = self._rename(f"{path}.weight")
        own_path = key.removesuffix(".weight")
        module: Any = self._modules.get(own_path)
        if is_converted and key in self._empty:
            self._decline(f"{path}.{mark}", key)
        if is_converted or not core.is_plain_linear(module) or key in self._tied:
            return None
        if own_path.endswith("DenseReluDense.wo"):  # T5 and its kin cast activations to that weight's dtype.
            raise core.NotCoveredError(f"{self._weights.name} for {own_path}")
        return core.Site((path, own_path), module.out_features, module.in_features, settings)

    def _without_bias(self, site: core.Site, stored: core.Stored) -> core.Stored:
        has_own = self._modules[site.names[-1]].bias is not None
        return {suffix: tensor for suffix, tensor in stored.items() if not (suffix == "bias" and has_own)}

    def _refuse_others(self, path: str, marked: list[str]) -> None:
        """What belongs to no module is transformers' to report, as for layers that the config has cut off."""
        module = self._module_at(path)
        for suffix in sorted(marked):
            key, tensor = self._rename(f"{path}.{suffix}")[0], self._by_path[path][suffix]
            if key in self._empty:
                if core.is_narrow(tensor) and self._empty[key].is_floating_point():
                    self._decline(f"{path}.{suffix}", key)
            elif module is not None and suffix in self._weights.marks:
                self._decline(f"{path}.{suffix}", key)

    def _decline(self, key: str, target: str) -> None:
        name, module = self._weights.name, self._modules.get(target.rpartition(".")[0])
        if "Experts" not in type(module).__name__:
            raise core.NotCoveredError(f"{name} outside plain linear layers, as in {key},")
        if fault := self._weights.stock_fault_with_experts(vars(self._model.config.quantization_config)):
            raise errors.UnsupportedSetupError(
                f"{key} belongs to experts that transformers reorders as it loads them. In {name} it {fault}. Load "
                "the 16-bit model in bitsandbytes' 4 bits, with apply_patches(quantize_experts=True)."
            )
        raise core.NotCoveredError(f"{name} for experts that transformers reorders, as in {key},")

    def refuse_float_checkpoint(self, settings: core.Settings) -> None:
        for site in self._weights.expected(self._model, core.linear_sites(self._model, settings)):
            raise ValueError(
                f"The config says that {site.names[0]}.weight is in {self._weights.name}, but the checkpoint has no "
                "such layer. If it is a 16-bit checkpoint, delete quantization_config from its config.json."
            )
