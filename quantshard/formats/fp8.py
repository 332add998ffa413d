"""Fine-grained FP8: e4m3 codes, and a scale for each block. The blocks at the edges may be smaller."""

from typing import ClassVar

import torch

from quantshard.formats import small_floats
from quantshard.formats.base import Format, NotCoveredError, Settings, Site
from quantshard.formats.coding import Coding, grid_of
from quantshard.formats.packing import FLOATS, REGROUPED_SCALES, Parts
from quantshard.formats.settings import ANY_FORMAT

_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_SCALE_DTYPES = (*FLOATS[::-1], *small_floats.E8M0)
_E4M3 = ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn")


class Fp8(Format):
    name, method = "FP8", "fp8"
    marks: tuple[str, ...] = _SCALES
    unused = ("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "output_scale")
    known_keys: tuple[str, ...] = (
        *ANY_FORMAT,
        *("fmt", "weight_block_size", "weight_per_tensor", "modules_to_convert", "is_checkpoint_fp8_serialized"),
        *("activation_scheme", "act_per_tensor", "kv_cache_scheme", "kv_cache_quant_algo"),
    )
    known_values: ClassVar = {"scale_fmt": ["float", "ue8m0"], "expert_dtype": ["fp8"], "store_dtype": ["fp8"]}

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if (kind := settings.get("fmt") or "e4m3").lower().removeprefix("torch.") not in _E4M3:
            raise NotCoveredError(f"FP8 in {kind}")

    def select(self, model: torch.nn.Module, sites: list[Site]) -> list[Site]:
        """transformers also leaves out the layers that a model keeps in float32, and so do published checkpoints."""
        kept = tuple(getattr(model, "_keep_in_fp32_modules", None) or ())
        return [site for site in super().select(model, sites) if not any(each.endswith(kept) for each in site.names)]

    def describe(self, parts: Parts, site: Site) -> Coding:
        shape, block = (site.outputs, site.inputs), site.settings.get("weight_block_size", (128, 128))
        codes, order = small_floats.take_codes(parts, "weight", shape, 8)
        suffix = next(filter(parts.has, _SCALES), _SCALES[0])
        if parts.has(REGROUPED_SCALES):
            parts.carry(suffix)
            block = site.outputs // parts.stored[REGROUPED_SCALES].shape[0], block[1]
            scales = parts.take(REGROUPED_SCALES, _SCALE_DTYPES, grid_of(shape, block))
        elif block is None or (suffix == "weight_scale" and "weight_block_size" not in site.settings):
            block, scales = shape, parts.take(suffix, _SCALE_DTYPES, (), (1,), (1, 1))
        else:
            scales = parts.take(suffix, _SCALE_DTYPES, grid_of(shape, block))
        parts.carry("activation_scale", "input_scale", "qscale_act", *self.unused)
        return Coding(shape, 8, codes, order, scales, (block[0], block[1]), torch.float32, is_float=True)
