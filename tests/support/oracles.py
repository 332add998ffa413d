"""Each format's independent decoder. Those of `makers` run in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

MAKERS = Path(sys.prefix, "oracles")


def from_makers(function, argument, folder):
    """The result of a function of `tests.support.makers`."""
    if not MAKERS.is_dir():
        pytest.skip("needs requirements/oracles.txt, installed as the Makefile does")
    torch.save(argument, file := Path(folder, "exchange.pt"))
    environment = {**os.environ, "PYTHONPATH": str(MAKERS), "TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.support.makers", function, file]
    subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parents[2])
    return torch.load(file)


def from_transformers_fp8(tensors):
    """It takes the size of a block from the shape of the scales."""
    decoder = pytest.importorskip("transformers.integrations.finegrained_fp8").Fp8Dequantize(None)
    scales = tensors.get("weight_scale_inv", tensors.get("weight_scale"))
    return decoder._dequantize_one(tensors["weight"], scales, torch.float32)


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
