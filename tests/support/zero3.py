"""ZeRO-3 jobs on a rank."""

import contextlib

import torch
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from tests.support import jobs


def config(dtype="bfloat16", accumulation=1, **zero):
    # Without these zeros, nothing of a tiny model is ever released.
    limits = ("param_persistence_threshold", "max_reuse_distance", "max_live_parameters", "prefetch_bucket_size")
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0,
        "bf16": {"enabled": dtype == "bfloat16"},
        "fp16": {"enabled": dtype == "float16", "loss_scale": 1},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 4096,
            "stage3_gather_16bit_weights_on_model_save": True,
            **{f"stage3_{limit}": 0 for limit in limits},
            **zero,
        },
    }


@contextlib.contextmanager
def configured(**options):
    """Turns ZeRO-3 on for `from_pretrained` inside the block, and yields the DeepSpeed config."""
    settings = config(**options)
    keep_alive = HfDeepSpeedConfig(settings)
    try:
        yield settings
    finally:
        del keep_alive
        unset_hf_deepspeed_config()


def initialize(model, settings, optimizer=torch.optim.SGD):
    import deepspeed

    engine = deepspeed.initialize(model=model, optimizer=optimizer(jobs.trainable(model), lr=0.05), config=settings)[0]
    assert all(hasattr(parameter, "ds_id") for parameter in model.parameters())
    return engine


def train(engine, steps=2):
    losses = []
    for _ in range(steps):
        loss = jobs.loss_of(engine)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def cast_as_configured(reference, dtype="bfloat16"):
    """Give an unsharded model the dtypes that an engine with this `dtype` in its config should have."""
    from deepspeed import DeepSpeedEngine

    casts_buffers = not hasattr(DeepSpeedEngine, "_cast_module_mixed_precision")
    floats = [p for p in reference.parameters() if type(p).__name__ == "Parameter"]
    for tensor in [*floats, *(reference.buffers() if casts_buffers else ())]:
        if tensor.is_floating_point() and dtype != "float32":
            tensor.data = tensor.data.to(getattr(torch, dtype))
    for buffer in reference.buffers():
        buffer.data = buffer.data.to(jobs.DEVICE)
    return reference


def train_both(build, dtype="bfloat16", steps=2, **zero):
    """The losses of `build()` under ZeRO-3, and unsharded."""
    with configured(dtype=dtype, **zero) as settings:
        model = build()
        losses = train(initialize(model, settings), steps)
    return losses, jobs.train_plainly(cast_as_configured(build(), dtype), steps)
