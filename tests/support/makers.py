"""The formats' own packages, as decoders and as writers of checkpoints. They patch other libraries when imported.

python -m tests.support.makers FUNCTION FILE replaces the argument in that file with the function's result.
"""

import copy
import re
import sys
import types

import torch


def decode_with_gptqmodel(layers):
    """The matrix of each (config, tensors) pair, by name."""
    return {name: _gptqmodel(*layer) for name, layer in layers.items()}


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


def decode_with_modelopt(layers):
    """The float32 matrix of each (config, tensors) pair, by name."""
    return {name: _modelopt(config["quant_algo"].upper(), tensors) for name, (config, tensors) in layers.items()}


def _modelopt(algorithm, tensors):
    from modelopt.torch.quantization import qtensor

    codes, scales = tensors["weight"], tensors["weight_scale"]
    shape, options = torch.Size([len(codes), codes.shape[1] * (2 if "FP4" in algorithm else 1)]), {}
    if "NVFP4" in algorithm:
        kind, options = qtensor.NVFP4QTensor, {"double_scale": tensors["weight_scale_2"], "block_sizes": {-1: 16}}
    elif "MXFP4" in algorithm:
        kind, options, scales = qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}, scales.view(-1, 1)
    elif algorithm == "MXFP8":
        kind = qtensor.MXFP8QTensor
    elif algorithm == "FP8_PB_WO":
        kind, options, scales = qtensor.FP8QTensor, {"block_sizes": {-2: 128, -1: 128}}, scales[:, 0, :, 0]
    else:
        kind, scales = qtensor.FP8QTensor, scales.view(-1, 1)
    return kind(shape, torch.float32, codes).dequantize(scale=scales, **options)


def _load(path):
    import transformers as tf

    return tf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)


def export_with_modelopt(jobs):
    """Quantizes and exports each (source, folder, presets). `presets` has a config's name by wildcard of layers."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    for source, folder, presets in jobs:
        model, (first, *others) = _load(source), presets.items()
        config = copy.deepcopy(getattr(mtq, first[1]))
        for wildcard, name in others:
            entries = (each for each in getattr(mtq, name)["quant_cfg"] if "cfg" in each)
            config["quant_cfg"] += [{**each, "quantizer_name": wildcard + each["quantizer_name"]} for each in entries]
        mtq.quantize(model, config, lambda model: model(torch.arange(64).view(2, -1) + 1))
        export_hf_checkpoint(model, export_dir=folder)


def export_with_auto_round(jobs):
    """Quantizes and saves each (source, folder, format, options). Returns the matrices that its own layers apply."""
    import transformers as tf
    from auto_round import AutoRound

    results = []
    for source, folder, layout, options in jobs:
        rounding = AutoRound(_load(source), tf.ByT5Tokenizer(), iters=0, disable_opt_rtn=True, **options)
        _, saved = rounding.quantize_and_save(folder, format=layout)
        saved = saved[0] if isinstance(saved, list) else saved
        config = tf.AutoRoundConfig(backend="torch" if "awq" not in layout else "auto")
        model = tf.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32, quantization_config=config)
        layers = {name: each for name, each in model.named_modules() if hasattr(each, "qweight")}
        widths = {name: getattr(each, "infeatures", None) or each.in_features for name, each in layers.items()}
        results.append((saved, {name: each(torch.eye(widths[name])).T.detach() for name, each in layers.items()}))
    return results


if __name__ == "__main__":
    # gptqmodel's binding of PCRE has no wheels. It serves only for the names of modules.
    flags = types.SimpleNamespace(CASELESS=re.IGNORECASE, DOTALL=re.DOTALL, MULTILINE=re.MULTILINE)
    sys.modules["pcre"] = types.SimpleNamespace(**vars(re), Flag=flags)
    torch.save(globals()[sys.argv[1]](torch.load(sys.argv[2])), sys.argv[2])
