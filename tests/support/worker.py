"""The main loop of one rank: it receives functions from `ranks.py`, runs them and sends back the results."""

import gc
import importlib
import importlib.util
import os
import sys
import traceback
from multiprocessing.connection import Client

from tests.support import merged

ENVIRONMENT = {"TORCHDYNAMO_DISABLE": "1", "USE_HUB_KERNELS": "0"}


def allow_cpu():
    """Lets old releases quantize on the CPU, and skips a compile. The quantization and the engines stay real."""
    import torch
    import transformers
    from packaging.version import Version

    if importlib.util.find_spec("bitsandbytes"):  # Its eval-only kernel rounds differently.
        importlib.import_module("bitsandbytes.nn.modules").has_avx512bf16 = lambda: False
    if importlib.util.find_spec("deepspeed"):
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    if torch.cuda.is_available():
        return
    _copy_when_offloading()
    version = Version(transformers.__version__)
    if version < Version("4.45"):
        for module in (transformers.utils.import_utils, transformers.utils, transformers.modeling_utils):
            module.is_bitsandbytes_available = lambda: True
        for name in ("Bnb4BitHfQuantizer", "Bnb8BitHfQuantizer"):
            quantizer = getattr(transformers.quantizers.auto, name)
            quantizer.validate_environment = lambda self, *args, **kwargs: None
            quantizer.update_device_map = lambda self, device_map: device_map or {"": "cpu"}
    elif version < Version("4.53"):
        importlib.import_module("transformers.integrations.bitsandbytes").is_ipex_available = lambda: True


def _copy_when_offloading():
    """For a full state dict FSDP1 moves a unit to the CPU and frees the source. On the CPU the two are one."""
    from torch.distributed.fsdp import _optim_utils
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    move, offload = FlatParamHandle.flat_param_to, FlatParamHandle.to_cpu

    def to_cpu(self):
        self.flat_param_to = lambda device: (vars(self).pop("flat_param_to"), move(self, device, copy=True))
        return offload(self)

    FlatParamHandle.to_cpu = to_cpu
    # With `use_orig_params`, it also gathers each of Adam's moments into one buffer, and counts on offloading to copy.
    unflatten = _optim_utils._unflatten_orig_param_states
    _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(*args[:-1], False)


def join_ranks():
    import torch

    backend = "nccl" if torch.cuda.is_available() else "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if importlib.util.find_spec("deepspeed"):
        importlib.import_module("deepspeed").init_distributed(backend)
    else:
        torch.distributed.init_process_group(backend)


def _forget_zero_init():
    """On leaving `zero.Init`, DeepSpeed before 0.17.6 copies `PreTrainedModel.__init__` into subclasses without one.

    That hides the `__init__` of a mixin, so a `LlamaForSequenceClassification` of a later case would have no layers.
    """
    from transformers import PreTrainedModel

    classes = PreTrainedModel.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
        if getattr(vars(cls).get("__init__"), "__qualname__", None) == "PreTrainedModel.__init__":
            del cls.__init__


def forget_case(environment):
    """Resets the libraries' global state and the environment between two cases."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    _forget_zero_init()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.clear()
    os.environ.update(environment)
    gc.collect()
    gc.freeze()  # `live_bytes` then sees only the next case's tensors.


def main(way, folder):
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # Old DeepSpeed predates this default of torch.load.
    pipe = Client(f"{folder}/{os.environ['RANK']}")
    allow_cpu()
    join_ranks()
    if way in merged.WAYS:
        merged.assert_imported()
    if way == "renamed":
        merged.miss_the_names()
    environment = dict(os.environ)
    applied = None
    while True:
        module, name, args, kwargs, patches = pipe.recv()
        try:
            case = getattr(importlib.import_module(module), name)
            if way in ("patched", "both", "renamed", "default"):
                import quantshard

                if applied == (patches, quantshard.status()):  # The last case has left them as they were.
                    quantshard.log.warn_once.cache_clear()
                else:
                    quantshard.remove_patches()
                    applied = patches, quantshard.apply_patches(**patches)
            forget_case(environment)
            outcome = case(*args, **kwargs), None
            assert way != "diff" or "quantshard" not in sys.modules
        except Exception as error:
            outcome = None, (f"{type(error).__name__}: {error}", traceback.format_exc())
        pipe.send(outcome)


def forked(way, folder, environment):
    importlib.import_module("tests.support.preload").torch.seed()
    os.environ.update(environment)
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    main(way, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
