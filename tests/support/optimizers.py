"""Trainer runs with bitsandbytes' optimizers, on an adapter whose tensors are cut in every way."""

import torch

from tests.support import jobs, resuming, trainers
from tests.support.ranks import require, require_engine

RANKS = {"q_proj": 1, "v_proj": 3, "up_proj": 67, "gate_proj": 64}
"""LoRA's rank by layer: small factors with an empty shard and with uneven ones, and factors that are large enough for
8 bits, whose shards end in the middle of a block or with one."""


def require_optimizers():
    require_engine("fsdp2")
    require("transformers>=5", "bitsandbytes>=0.50")  # Older ones have no optimizers for the CPU.


def train(path, folder, setup, optim, resume=None, ranks=None, **options):
    """The losses of five steps, and the kinds of first moment that the optimizer ends with: `(dtype, is paged)`."""
    import bitsandbytes

    bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()  # It remembers earlier cases' parameters.
    engine, config = resuming.SETUPS[setup]
    options = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-3, **options}
    args = trainers.arguments(engine, folder, fsdp_config=config, optim=optim, bf16=False, **options)
    ranks = ranks or RANKS
    base = jobs.load(path, dtype="float32", storage="uint8")
    model = jobs.add_lora(base, "float32", target_modules=list(ranks), rank_pattern=ranks, task_type="CAUSAL_LM")
    trainer = trainers.trainer(model, args)
    trainer.train(resume_from_checkpoint=resume)
    trainers.assert_engine(trainer, engine)
    torch.distributed.barrier()
    moments = [state["state1"] for state in trainer.optimizer.state.values()]
    return trainers.losses(trainer), {(str(each.dtype), hasattr(each, "is_paged")) for each in moments}
