"""Each format's independent decoder. gptqmodel patches other libraries, so it runs in a process of its own.

python -m tests.support.oracles FILE replaces a file of (config, tensors) pairs with the matrices that gptqmodel makes.
"""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

GPTQMODEL = Path(sys.prefix, "oracles")


def from_gptqmodel(layers, folder):
    if not GPTQMODEL.is_dir():
        pytest.skip("needs requirements/oracles.txt, installed as the Makefile does")
    torch.save(layers, file := folder / "layers.pt")
    environment = {**os.environ, "PYTHONPATH": str(GPTQMODEL), "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run([sys.executable, "-m", __name__, file], check=True, env=environment, cwd=Path(__file__).parents[2])
    return torch.load(file)


def _gptqmodel(config, tensors):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    if config["quant_method"] == "awq":
        size = config["group_size"] if config["group_size"] > 0 else len(tensors["qweight"])
        return dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"], 4, size).T
    # It takes only the usual group sizes, but decodes by g_idx alone.
    shape = len(tensors["g_idx"]), tensors["scales"].shape[1]
    layer = TorchLinear(config["bits"], 32, config["sym"], config["desc_act"], *shape)
    for name, tensor in tensors.items():
        setattr(layer, name, tensor.contiguous())
    if config["checkpoint_format"] == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, config["bits"], torch.int32)
    layer.post_init()
    return layer.dequantize_weight().T


def from_ml_dtypes(config, tensors):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    codes, scales = tensors["weight"].view(torch.uint8).numpy(), tensors["weight_scale_inv"]
    is_e8m0 = scales.element_size() == 1
    scales = scales.view(torch.uint8).numpy().view(ml_dtypes.float8_e8m0fnu) if is_e8m0 else scales.float().numpy()
    block = config["weight_block_size"] or codes.shape
    scales = np.kron(np.atleast_2d(scales.astype(np.float32)), np.ones(block, np.float32))
    values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return torch.from_numpy(values * scales[: codes.shape[0], : codes.shape[1]])


def from_transformers_mxfp4(config, tensors):
    decoder = pytest.importorskip("transformers.integrations.mxfp4", reason="needs transformers 5")
    if not hasattr(decoder, "_convert_moe_packed_tensors"):
        pytest.skip("needs transformers 5")
    return decoder.convert_moe_packed_tensors(tensors["blocks"][None], tensors["scales"][None], dtype=torch.float32)[
        0
    ].T


def from_compressed_tensors(config, tensors):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
    from compressed_tensors.quantization import QuantizationScheme

    weights, order = {**config["config_groups"]["group_0"]["weights"], "actorder": None}, slice(None)
    if "weight_g_idx" in tensors:  # This release has dropped group order, so it gets the columns sorted by group.
        by_group = tensors["weight_g_idx"].argsort()
        codes = unpack_from_int32(tensors["weight_packed"], 4, tensors["weight_shape"])
        tensors, order = {**tensors, "weight_packed": pack_to_int32(codes[:, by_group], 4)}, by_group.argsort()
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    return compressor.decompress(tensors, QuantizationScheme(targets=["Linear"], weights=weights))["weight"][:, order]


if __name__ == "__main__":
    # gptqmodel's binding of PCRE has no wheels. It serves only for the names of modules.
    flags = types.SimpleNamespace(CASELESS=re.IGNORECASE, DOTALL=re.DOTALL, MULTILINE=re.MULTILINE)
    sys.modules["pcre"] = types.SimpleNamespace(**vars(re), Flag=flags)
    torch.save({name: _gptqmodel(*layer) for name, layer in torch.load(sys.argv[1]).items()}, sys.argv[1])
