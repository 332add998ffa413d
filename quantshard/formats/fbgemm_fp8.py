"""FBGEMM's FP8, as in Llama 3.1 405B: e4m3 codes, and a float32 scale for each output."""

from quantshard.architectures import is_transposed
from quantshard.formats import small_floats
from quantshard.formats.base import Format, Site
from quantshard.formats.coding import Coding
from quantshard.formats.packing import Parts
from quantshard.formats.settings import ANY_FORMAT


class FbgemmFp8(Format):
    name, method = "FBGEMM FP8", "fbgemm_fp8"
    marks = ("weight_scale",)
    known_keys = (*ANY_FORMAT, "activation_scale_ub")

    def describe(self, parts: Parts, site: Site) -> Coding:
        rows, columns = shape = site.outputs, site.inputs
        # Llama 4's fused experts are stored as (in, out), so there each column has a scale.
        block, count = ((rows, 1), columns) if site.experts and is_transposed(site.module) else ((1, columns), rows)
        coding = small_floats.fp8(parts, shape, block, "weight_scale", [(count, 1), (1, count)])
        parts.carry("input_scale_ub")
        return coding
