"""The kernels compile with the installed Triton, for every GPU from sm75 to sm120 that it knows. This needs no GPU."""

import itertools
import re

import pytest
import torch
from packaging.version import Version

from tests.formats.test_decoding import DTYPES, layer, shapes_for
from tests.support import packers

triton = pytest.importorskip("triton")
if torch.cuda.is_available():
    pytest.skip("the other tests run the kernels on this GPU", allow_module_level=True)

HAS_BLACKWELL = Version(triton.__version__).release >= (3, 3)
ARCHITECTURES = [75, 80, 86, 89, 90, *[100, 120] * HAS_BLACKWELL]


class NoGpu:
    """What Triton asks of its driver in order to compile. Each architecture is a device of its own, for its cache."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.architecture, 32)


def compiled(launcher, architecture, tensors, numbers):
    triton.runtime.driver.set_active(NoGpu(architecture))
    kernel = launcher.compile(tensors, numbers)
    assert kernel.asm["cubin"] and re.search(rf"\.target sm_{architecture}a?\b", kernel.asm["ptx"])
    return kernel


@pytest.mark.parametrize(("architecture", "dtype"), [*itertools.product(ARCHITECTURES, DTYPES)])
def test_nf4(architecture, dtype):
    from quantshard.formats.kernels import bnb_4bit

    values, codes, floats = torch.empty(8, dtype=dtype), torch.empty(8, dtype=torch.uint8), torch.empty(8)
    for scales, nested_block in [(floats, 0), (codes, 256)]:
        tensors = values, codes, scales, floats, floats, floats, floats
        kernel = compiled(bnb_4bit.launcher(64, nested_block), architecture, tensors, (0, 1))
        assert "st.global.v4" in kernel.asm["ptx"]


# Each variant has a usual and an odd shape, and the architectures and dtypes take turns.
@pytest.mark.parametrize(
    ("name", "shape", "architecture", "dtype"),
    [
        (*case, architecture, DTYPES[index % len(DTYPES)])
        for index, (case, architecture) in enumerate(
            zip(
                ((name, shape) for name in packers.VARIANTS for shape in shapes_for(name)[:2]),
                itertools.cycle(ARCHITECTURES),
            )
        )
    ],
)
def test_each_variant(name, shape, architecture, dtype):
    packing, data, _, _ = layer(name, shape)
    compiled(packing.coding.kernel.launcher(), architecture, (torch.empty(8, dtype=dtype), data), (0,))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", ["gptq", "nvfp4", "mxfp4"])
def test_a_stack_and_its_kind_of_scales(name, architecture):
    """Old releases compile a comparison with a constant dtype to False, and would take these scales for integers."""
    packing, data, _, _ = layer(name)
    launcher = packing.coding.kernel.launcher(packing.nbytes, 2**20, 2**10)
    kernel = compiled(launcher, architecture, (torch.empty(8, dtype=torch.bfloat16), data), (0,))
    assert not re.search("arith.[su]itofp", kernel.asm["ttir"])
