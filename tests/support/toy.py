"""A weight format that quantshard has never heard of: a small library of its own, and then its `Format`.

Each row is int8 codes and a scale. The codes are kept in float16 words, so any cast or float copy would show.
"""

import types

import torch
from torch import nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantshard.distributed.parameter import new_sharded_parameter, set_shard
from quantshard.formats.base import Format
from quantshard.formats.scales import Scales


def quantize(rows):
    scales = rows.float().abs().amax(dim=1) / 127
    return (rows.float() / scales[:, None]).round().to(torch.int8), scales


class ToyState(types.SimpleNamespace):
    pass


class ToyWeight(nn.Parameter):
    pass


class ToyMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x @ layer.decode().to(x.dtype).T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.layer.decode().to(gradient.dtype), None


class ToyLinear(nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features, bias=False)
        self.weight, self.state = ToyWeight(self.weight.data, requires_grad=False), ToyState(scales=None)

    def new_weight(self, words, scales):
        weight = ToyWeight(words, requires_grad=False)
        weight.state, self.state.scales = self.state, scales
        return weight

    def decode(self):
        codes = self.weight.reshape(-1).view(torch.int8)[: self.out_features * self.in_features]
        return codes.view(self.out_features, -1) * self.state.scales[:, None]

    def forward(self, x):
        return ToyMatmul.apply(x, self)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.weight.is_meta:
            destination[f"{prefix}scales"] = self.state.scales.detach()


class ToyQuantize(ConversionOps):
    def convert(self, input_dict, model=None, full_layer_name=None, **kwargs):
        codes, scales = quantize(next(iter(input_dict.values()))[0])
        layer = model.get_submodule(full_layer_name.rpartition(".")[0])
        return {full_layer_name: layer.new_weight(codes.view(torch.float16).view(-1, 1), scales)}


@register_quantization_config("toy")
class ToyConfig(QuantizationConfigMixin):
    def __init__(self, **kwargs):
        self.quant_method = "toy"


@register_quantizer("toy")
class ToyQuantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self):
        return True

    def update_device_map(self, device_map):
        return device_map or {"": 0 if torch.cuda.is_available() else "cpu"}

    def _process_model_before_weight_loading(self, model, **kwargs):
        for path, module in list(model.named_modules()):
            if path.endswith("_proj"):
                model.set_submodule(path, ToyLinear(module.in_features, module.out_features))

    def param_needs_quantization(self, model, param_name, **kwargs):
        return param_name.endswith("_proj.weight")

    def get_quantize_ops(self):
        return ToyQuantize()


class ToyDecoder:
    def __init__(self, layer):
        self.shape = layer.out_features, layer.in_features


class Toy(Format):
    name = method = "toy"
    has_own_layers = True
    suffixes = ("scales",)

    def describe(self, parts, site):
        parts.take("weight", [torch.float16], (site.outputs * site.inputs // 2, 1))
        parts.take("scales", [torch.float32], (site.outputs,))

    def owns(self, parameter):
        return isinstance(parameter, ToyWeight)

    def is_packed(self, holder):
        return isinstance(getattr(holder, "state", None), ToyState)

    def decoders(self, module):
        return {"weight": ToyDecoder(module)} if self.is_packed(module) else {}

    def read(self, request):
        source, reader = request.stored["weight"], request.reader
        row, words = source.shape[1], request.placement.empty_shard((source.numel // 2, 1), torch.float16)
        scales = reader.quantize(source, words, row, row, lambda values: quantize(values.view(-1, row)))
        return set_shard(
            request.layer.new_weight(torch.empty(0), new_sharded_parameter(scales)), words, is_packed=True
        )

    def scales(self, holder):
        return Scales(holder.state, "scales")

    def entries(self, layer, scales):
        return {"scales": scales}

    def restore(self, layer, entries):
        layer.state.scales = entries["scales"]
