"""Training steps in which each rank has data of its own."""

import torch
import torch.distributed as dist

from tests.support import jobs

ALL_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# What Trainer makes of "auto" for a hidden size of 64, with DeepSpeed's defaults scaled down to a few layers.
AUTO = {
    "reduce_bucket_size": 64**2,
    "stage3_prefetch_bucket_size": int(0.9 * 64**2),
    "stage3_param_persistence_threshold": 100,
    "stage3_max_live_parameters": 100_000,
    "stage3_max_reuse_distance": 50_000,
}


def qlora(path, checkpointing=None, storage="uint8", dtype="bfloat16", bits=4, auto="AutoModelForCausalLM", **lora):
    model = jobs.load(path, storage=storage, dtype=dtype, bits=bits, auto=auto, trust_remote_code=True)
    jobs.enable_checkpointing(model, checkpointing)
    return jobs.add_lora(model, dtype, **{"target_modules": ALL_LINEAR, **lora})


def layers_of(model):
    return [module for module in model.modules() if type(module).__name__ in ("LlamaDecoderLayer", "OwnLayer")]


def own_loss(model, step=0):
    return jobs.loss_of(model, seed=10 * step + dist.get_rank())


def under_zero3(engine, steps, loss_of=own_loss):
    """The loss of each micro-step, and a digest of every gradient after it."""
    from deepspeed.utils import safe_get_full_grad

    seen = []
    for step in range(steps):
        loss = loss_of(engine, step)
        engine.backward(loss)
        gradients = torch.cat([safe_get_full_grad(each).flatten() for each in jobs.trainable(engine)])
        assert gradients.count_nonzero() > 0
        seen.append((loss.item(), jobs.digest(gradients)))
        engine.step()
    return seen


def routed_loss(model, step, rank):
    """For the remote experts: each rank takes two of the four, one of them alone, and nobody takes the last."""
    ids = torch.arange(8, device=jobs.DEVICE) // 2 * 4 + torch.tensor([0, 1 + (rank + step) % 2] * 4).to(jobs.DEVICE)
    return model(input_ids=ids[None], labels=ids[None]).loss


def routed_reference(model, steps):
    """This rank's losses when one process takes the mean gradient over all ranks' data."""
    optimizer, losses = torch.optim.SGD(jobs.trainable(model), lr=0.05), []
    for step in range(steps):
        each = [routed_loss(model, step, rank) for rank in range(dist.get_world_size())]
        torch.stack(each).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(each[dist.get_rank()].item())
    return losses
