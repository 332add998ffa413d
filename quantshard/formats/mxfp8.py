"""MXFP8, as MiniMax publishes it: FP8's keys and settings, with a power of two for every 32 inputs."""

from quantshard.formats import small_floats
from quantshard.formats.base import NotCoveredError, Settings, Site
from quantshard.formats.coding import Coding
from quantshard.formats.fp8 import Fp8
from quantshard.formats.packing import Parts


class Mxfp8(Fp8):
    name, method = "MXFP8", "mxfp8"

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if tuple(block := settings.get("weight_block_size") or small_floats.MX_BLOCK) != small_floats.MX_BLOCK:
            raise NotCoveredError(f"MXFP8 in blocks of {block}")

    def describe(self, parts: Parts, site: Site) -> Coding:
        scale_key = next(filter(parts.has, self.marks), self.marks[0])
        coding = small_floats.mx(parts, (site.outputs, site.inputs), 8, "weight", scale_key)
        parts.carry(*self.unused)
        return coding
