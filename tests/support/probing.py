"""Adapts a launched rank to this machine, and records its memory. `probe/sitecustomize.py` starts it."""

import json
import os
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.support import memory, worker


def start(folder):
    rank, report = int(os.environ["RANK"]), {"loaded": [], "passes": [], "steps": [], "engines": []}
    if torch.cuda.device_count() == 1:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(rank))
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    elif not torch.cuda.is_available():
        os.environ["LOCAL_SIZE"] = os.environ["WORLD_SIZE"]
        worker.allow_cpu()
        worker.join_ranks()

    def note(key, value):
        report[key].append(value)
        Path(folder, f"rank{rank}.json").write_text(json.dumps(report))

    def after_the_load(parent, name, child):
        """peft begins to add its adapter, other than for a trial on the meta device."""
        if name == "lora_A" and not report["loaded"] and torch.get_default_device().type != "meta":
            note("loaded", memory.live_bytes())

    def before_a_pass(module, args):
        if (
            isinstance(module, torch.nn.Embedding) and args[0].shape[-1] > 1
        ):  # Or the cache of a generation would count.
            note("passes", memory.live_bytes())
        if type(module).__name__.endswith("DecoderLayer") and not report["engines"]:
            is_zero3 = all(hasattr(parameter, "ds_id") for parameter in module.parameters())
            note("engines", "zero3" if is_zero3 else "fsdp2" if hasattr(module, "_get_fsdp_state") else None)

    torch.nn.modules.module.register_module_module_registration_hook(after_the_load)
    torch.nn.modules.module.register_module_forward_pre_hook(before_a_pass)
    register_optimizer_step_pre_hook(lambda *args: note("steps", memory.live_bytes()))
