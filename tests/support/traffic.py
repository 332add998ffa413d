"""Records the operators and collectives that a rank runs, and the weights that ZeRO-3 has gathered."""

import collections
import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Collectives(TorchDispatchMode):
    """Inside the block, `gathers` gets the size of each all-gather's result, and `count` counts all collectives."""

    def __init__(self):
        super().__init__()
        self.gathers, self.count = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.count += 1
            if "allgather" in operator.name():
                self.gathers.append(sum(tensor.nbytes for tensor in tree_leaves(args[0])))
        return operator(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    """Inside the block, `calls` counts each operator by name, and under "DTensor" all that are given one."""

    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.update([operator.__name__.split(".")[0], *(each.__name__ for each in types)])
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def present(layers):
    """Samples, as each 4-bit weight is used in either pass, the bytes of each layer that ZeRO-3 has or is fetching."""
    samples = []
    weights = [[each for each in layer.parameters() if _is_packed(each)] for layer in layers]

    def sample(*args):
        samples.append([sum(size(each) for each in own if each.ds_status.name != "NOT_AVAILABLE") for own in weights])

    def after_forward(module, args, output):
        if _is_packed(module._parameters.get("weight")):
            sample()
            if output.requires_grad:
                output.grad_fn.register_hook(sample)

    with torch.nn.modules.module.register_module_forward_hook(after_forward):
        yield samples


def _is_packed(weight):
    return hasattr(weight, "quant_state") or hasattr(weight, "packing")


def size(parameter):
    return parameter.ds_numel * parameter.element_size()


def packed_size(layer):
    return sum(size(each) for each in layer.parameters() if _is_packed(each))
