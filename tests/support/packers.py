"""Random layers in each format's layout, made without quantshard or any quantization library.

A packer takes a shape and a spread, and returns the tensors by suffix and the matrix that they stand for.
"""

import functools
import math

import numpy as np
import torch

E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_E2M3_SIZES = [
    *(step / 8 for step in range(16)),
    *(step / 4 for step in range(8, 16)),
    *(step / 2 for step in range(8, 16)),
]
_E2M3 = torch.tensor([sign * value for sign in (1.0, -1.0) for value in _E2M3_SIZES])
E8M0 = getattr(torch, "float8_e8m0fnu", torch.uint8)


def _words(codes, bits):
    """Along the last axis, lowest bits first."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % (32 // bits))).to(torch.uint8)
    data = codes if bits == 8 else codes[..., 0::2] + 16 * codes[..., 1::2]
    return data.flatten().view(torch.int32).view(*data.shape[:-1], -1)


def _scales(size, shape, dtype):
    return ((0.5 + torch.rand(shape)) * size).to(dtype)


def _spread(grid, block, shape):
    return grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def _grid(shape, block):
    return [math.ceil(length / size) for length, size in zip(shape, block, strict=True)]


def _fp8_codes(shape):
    """Every finite value can occur, subnormal ones too."""
    ordinary = (torch.randn(shape) * 100).clamp(-448, 448).to(E4M3).view(torch.uint8)
    anything = (torch.randint(127, shape) + 128 * torch.randint(2, shape)).to(torch.uint8)
    return torch.where(torch.rand(shape) < 0.1, anything, ordinary).view(E4M3)


def _zeros(shape, bits):
    """Mostly near the middle, as real ones are. The first two are the extremes."""
    zeros = 2 ** (bits - 1) + torch.randint(-2, 2, shape)
    if zeros.numel() > 1:
        zeros.view(-1)[:2] = torch.tensor([0, 2**bits - 1])
    return zeros


def awq(outputs, inputs, std, group=32):
    group = inputs if group == -1 else group
    grid = _grid((inputs, outputs), (group, 1))
    codes, zeros, scales = torch.randint(16, (inputs, outputs)), _zeros(grid, 4), _scales(std / 5, grid, torch.half)

    def pack(values):
        return _words(values.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)

    of_input = torch.arange(inputs) // group
    matrix = (codes - zeros[of_input]).half() * scales[of_input]
    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales}, matrix.T


def gptq(outputs, inputs, std, bits=4, group=32, shuffled=False, symmetric=False, v2=False):
    group = inputs if group == -1 else group
    grid = _grid((inputs, outputs), (group, 1))
    codes, scales = torch.randint(2**bits, (inputs, outputs)), _scales(3 * std / 2**bits, grid, torch.half)
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else _zeros(grid, bits)
    of_input = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // group
    tensors = {
        "qweight": _words(codes.T, bits).T,
        "qzeros": _words(zeros, bits) - (0 if v2 else _words(torch.ones_like(zeros), bits)),
        "scales": scales,
        "g_idx": of_input.int(),
    }
    return tensors, ((codes - zeros[of_input]).half() * scales[of_input]).T


def fp8(outputs, inputs, std, block=(128, 128), scale="float32"):
    shape = outputs, inputs
    codes, block = _fp8_codes(shape), block or shape
    scales = _scales(std / 100, _grid(shape, block), getattr(torch, scale, torch.float32))
    stored = scales.view(()) if block is shape else scales
    if scale.startswith("e8m0"):
        exponents = scales.log2().round()
        scales, stored = exponents.exp2(), (exponents + 127).to(torch.uint8)
        stored = stored if scale == "e8m0_bytes" else stored.view(E8M0)
    return {"weight": codes, "weight_scale_inv": stored}, codes.float() * _spread(scales.float(), block, shape)


def compressed(outputs, inputs, std, layout, num_bits, strategy, type="int", symmetric=True, **scheme):
    shape, middle = (outputs, inputs), 2 ** (num_bits - 1)
    if strategy == "tensor_group":
        codes, scales, divisor = torch.randint(16, shape), _scales(100, (outputs, inputs // 16), E4M3), 300 / std
        divisor = _scales(divisor, (1,), torch.float32)
        tensors = {"weight_packed": _words(codes, 4).view(torch.uint8), "weight_scale": scales}
        tensors |= {"weight_global_scale": divisor, "input_global_scale": torch.rand(1)}
        return tensors, (_E2M1[codes] * _spread(scales.float() / divisor, (1, 16), shape)).bfloat16()

    blocks = {"tensor": shape, "channel": (1, inputs), "group": (1, scheme.get("group_size"))}
    block = blocks.get(strategy) or scheme["block_structure"]
    grid, order = _grid(shape, block), torch.randperm(inputs) if scheme.get("actorder") == "group" else slice(None)
    codes = _fp8_codes(shape) if type == "float" else torch.randint(-middle, middle, shape).to(torch.int8)
    scales = _scales(std / 100 if type == "float" else 1.5 * std / middle, grid, torch.bfloat16)
    zeros = torch.zeros(grid) if symmetric else _zeros(grid, num_bits) - middle
    matrix = (codes.float() - _spread(zeros, block, shape)[:, order]) * _spread(scales, block, shape)[:, order]

    tensors = {"weight": codes, "weight_scale": scales.view(1) if strategy == "tensor" else scales}
    if not symmetric:
        tensors["weight_zero_point"] = zeros.to(torch.int8).view(tensors["weight_scale"].shape)
    if layout == "pack-quantized":
        tensors |= {"weight_packed": _words(tensors.pop("weight").int() + middle, num_bits)}
        tensors |= {"weight_shape": torch.tensor(shape)}
        if not symmetric and strategy != "tensor":
            tensors["weight_zero_point"] = _words(zeros.T + middle, num_bits).T
    if scheme.get("actorder") == "group":
        tensors["weight_g_idx"] = (order // block[1]).int()
    return tensors, matrix.bfloat16()


def mxfp4(outputs, inputs, std):
    codes = torch.randint(16, (outputs, inputs))
    exponents = _scales(std / 3, (outputs, inputs // 32), torch.float32).log2().round()
    blocks = _words(codes, 4).view(torch.uint8).view(outputs, -1, 16)
    matrix = _E2M1[codes] * _spread(exponents.exp2(), (1, 32), codes.shape)
    return {"blocks": blocks, "scales": (exponents + 127).to(torch.uint8)}, matrix


def mx(outputs, inputs, std, bits, keys=("weight", "weight_scale"), dtypes=(torch.uint8, torch.uint8)):
    """MXFP4, MXFP6 or MXFP8 as one matrix of bytes. `dtypes` are those of packed codes and of the scales."""
    shape = outputs, inputs
    exponents = _scales(std / (100 if bits == 8 else 3), (outputs, inputs // 32), torch.float32).log2().round()
    if bits == 8:
        stored = _fp8_codes(shape)
        values = stored.float()
    else:
        codes = torch.randint(2**bits, shape)
        stream = np.unpackbits(codes.byte().numpy()[..., None], axis=-1, count=bits, bitorder="little")
        stored = torch.from_numpy(np.packbits(stream.reshape(outputs, -1), axis=-1, bitorder="little")).view(dtypes[0])
        values = (_E2M1 if bits == 4 else _E2M3)[codes]
    tensors = dict(zip(keys, (stored, (exponents + 127).byte().view(dtypes[1])), strict=True))
    return tensors, values * _spread(exponents.exp2(), (1, 32), shape)


def fp8_scaled(outputs, inputs, std, block, scale_shape):
    """FP8 with a float32 `weight_scale`. None in `block` is a whole side, and `scale_shape` reshapes the grid."""
    shape = outputs, inputs
    codes, block = _fp8_codes(shape), [size or length for size, length in zip(block, shape, strict=True)]
    scales = _scales(std / 100, _grid(shape, block), torch.float32)
    tensors = {"weight": codes, "weight_scale": scales.view(scale_shape(*scales.shape))}
    return tensors, codes.float() * _spread(scales, block, shape)


def modelopt_fp8(outputs, inputs, std):
    tensors, matrix = fp8_scaled(outputs, inputs, std, (None, None), lambda *grid: ())
    return tensors | {"input_scale": torch.rand(())}, matrix


def modelopt_nvfp4(outputs, inputs, std):
    codes, scales = torch.randint(16, (outputs, inputs)), _scales(100, (outputs, inputs // 16), E4M3)
    global_scale = _scales(std / 300, (), torch.float32)
    tensors = {"weight": _words(codes, 4).view(torch.uint8), "weight_scale": scales, "weight_scale_2": global_scale}
    matrix = _E2M1[codes] * _spread(scales.float() * global_scale, (1, 16), codes.shape)
    return tensors | {"input_scale": torch.rand(())}, matrix


def eetq_from(matrix):
    """EETQ's formula in NumPy, and the four steps by which it reorders the codes for its kernel."""
    values = matrix.float().numpy().T
    inputs, outputs = values.shape
    steps = np.abs(values).max(axis=0) / np.float32(128)
    with np.errstate(invalid="ignore"):
        ratios = (values / steps).astype(np.float64)
    codes = np.fmax(-128, np.fmin(127, np.copysign(np.floor(np.abs(ratios) + 0.5), ratios))).astype(np.int16)

    rows = [tile + row for tile in range(0, inputs, 16) for i in (0, 2, 4, 6) for row in (i, i + 1, i + 8, i + 9)]
    by_output = codes[rows].T
    tiles = [
        by_output[output + half, start : start + 64]
        for output in range(0, outputs, 2)
        for start in range(0, inputs, 64)
        for half in (0, 1)
    ]
    stored = (np.concatenate(tiles) + 128).astype(np.uint8).reshape(-1, 4)[:, [0, 2, 1, 3]]
    scales = torch.from_numpy(steps.astype(np.float16))
    tensors = {"weight": torch.from_numpy(stored.reshape(inputs, outputs).view(np.int8)), "weight_scales": scales}
    return tensors, torch.from_numpy(codes.T).half() * scales[:, None]


def eetq(outputs, inputs, std):
    return eetq_from((torch.randn(outputs, inputs) * std).bfloat16())


def _awq(group):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return config, functools.partial(awq, group=group)


def _gptq(bits=4, group=32, shuffled=False, symmetric=False, v2=False):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": shuffled, "sym": symmetric}
    packer = functools.partial(gptq, bits=bits, group=group, shuffled=shuffled, symmetric=symmetric, v2=v2)
    return config | {"checkpoint_format": "gptq_v2" if v2 else "gptq"}, packer


def _fp8(block, scale="float32"):
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    config |= {"scale_fmt": "ue8m0"} if scale.startswith("e8m0") else {}
    return config, functools.partial(fp8, block=block, scale=scale)


def _compressed(layout, num_bits, strategy, **scheme):
    scheme = {"num_bits": num_bits, "strategy": strategy, "type": "int", "symmetric": True, **scheme}
    config = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
        "ignore": ["lm_head"],
    }
    return config, functools.partial(compressed, layout=layout, **scheme)


def _compressed_mx(bits):
    layout = "mxfp8-quantized" if bits == 8 else f"mxfp{bits}-pack-quantized"
    config, _ = _compressed(layout, bits, "group", type="float", group_size=32, scale_dtype="torch.uint8")
    return config, functools.partial(mx, bits=bits, keys=("weight" if bits == 8 else "weight_packed", "weight_scale"))


def _modelopt(algorithm, packer, **options):
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    return config, functools.partial(packer, **options)


def _auto_round(packing, packer, **options):
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32, "sym": False}
    return config, functools.partial(packer, **options)


VARIANTS = {
    "awq": _awq(32),
    "awq-128": _awq(128),
    "awq-12": _awq(12),
    "awq-channel": _awq(-1),
    "gptq": _gptq(shuffled=True),
    "gptq-128": _gptq(group=128, symmetric=True),
    "gptq-v2": _gptq(v2=True),
    "gptq-12": _gptq(group=12),
    "gptq-8bit": _gptq(8, group=-1),
    "gptq-8bit-v2": _gptq(8, shuffled=True, v2=True),
    "fp8": _fp8([48, 40]),
    "fp8-128": _fp8([128, 128]),
    "fp8-bfloat16": _fp8([128, 128], "bfloat16"),
    "fp8-e8m0": _fp8([128, 128], "e8m0"),
    "fp8-e8m0-bytes": _fp8([1, 32], "e8m0_bytes"),
    "fp8-tensor": _fp8(None),
    "int4": _compressed("pack-quantized", 4, "group", group_size=32),
    "int4-zeros": _compressed("pack-quantized", 4, "group", group_size=32, symmetric=False),
    "int4-ordered": _compressed("pack-quantized", 4, "group", group_size=32, symmetric=False, actorder="group"),
    "int4-tensor": _compressed("pack-quantized", 4, "tensor", symmetric=False),
    "int8-packed": _compressed("pack-quantized", 8, "channel", symmetric=False),
    "int8": _compressed("int-quantized", 8, "channel"),
    "int8-zeros": _compressed("int-quantized", 8, "group", group_size=32, symmetric=False),
    "float8": _compressed("float-quantized", 8, "channel", type="float"),
    "float8-tensor": _compressed("float-quantized", 8, "tensor", type="float"),
    "float8-block": _compressed("float-quantized", 8, "block", type="float", block_structure=[128, 128]),
    "nvfp4": _compressed("nvfp4-pack-quantized", 4, "tensor_group", type="float", group_size=16),
    "eetq-saved": ({"quant_method": "eetq", "weights": "int8"}, eetq),
    "mxfp4": ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}, mxfp4),
    "mxfp4-compressed": _compressed_mx(4),
    "mxfp6-compressed": _compressed_mx(6),
    "mxfp8-compressed": _compressed_mx(8),
    "mxfp8": (
        {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
        functools.partial(mx, bits=8, keys=("weight", "weight_scale_inv")),
    ),
    "fp8-fbgemm": (
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        functools.partial(fp8_scaled, block=(1, None), scale_shape=lambda *grid: grid),
    ),
    "fp8-modelopt": _modelopt("FP8", modelopt_fp8),
    "fp8-modelopt-channel": _modelopt(
        "FP8_PER_CHANNEL_PER_TOKEN", fp8_scaled, block=(1, None), scale_shape=lambda rows, _: (rows,)
    ),
    "fp8-modelopt-block": _modelopt(
        "fp8_pb_wo", fp8_scaled, block=(128, 128), scale_shape=lambda rows, columns: (rows, 1, columns, 1)
    ),
    "nvfp4-modelopt": _modelopt("NVFP4", modelopt_nvfp4),
    "mxfp4-modelopt": _modelopt("MXFP4", mx, bits=4),
    "mxfp8-modelopt": _modelopt("MXFP8", mx, bits=8),
    "gptq-auto-round": _auto_round("auto_round:auto_gptq", gptq),
    "gptq-auto-round-v2": _auto_round("auto_round", gptq, v2=True),
    "awq-auto-round": _auto_round("auto_round:auto_awq", awq),
}
"""Each name's config and packer."""
