"""One rank of a QLoRA job, measured. Each rank writes its figures to REPORTS/<rank>.json."""

import argparse
import importlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers as tf

from benchmarks import meters

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# `apply_patches` imports most of these up front. A stock load must not be timed for them either.
LAZY_IMPORTS = (
    "bitsandbytes",
    "transformers.integrations.bitsandbytes",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
)
ZERO3 = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 2**24,
        "stage3_prefetch_bucket_size": 2**24,
        "stage3_max_live_parameters": 2**26,
        "stage3_max_reuse_distance": 0,
    },
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("reports", type=Path)
    parser.add_argument("--engine", choices=["none", "zero3", "fsdp1", "fsdp2"], default="zero3")
    parser.add_argument("--patched", action="store_true")
    parser.add_argument("--skip", nargs="*", default=[], help="patch ids")
    parser.add_argument("--storage", default="bfloat16")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--double-quant", action="store_true")
    parser.add_argument("--setup", help="for benchmarks.plan and planned_command")
    parser.add_argument("--eetq", action="store_true", help="in the place of bitsandbytes")
    parser.add_argument("--quantize-experts", action="store_true")
    parser.add_argument("--targets", choices=["all-linear", "attention", "stacks"], default="all-linear")
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--alternate", action="store_true", help="take turns with the other runs at each step")
    parser.add_argument("--recompute", action="store_true", help="default gradient checkpointing")
    parser.add_argument("--load-only", action="store_true")
    parser.add_argument("--cold", action="store_true", help="evict the checkpoint from the page cache first")
    parser.add_argument("--simulate", type=int, metavar="WORLD", help="pose as rank 0 of a world of this size")
    parser.add_argument("--link", type=float, default=400, metavar="GB/S", help="for benchmarks.dispatch and race")
    parser.add_argument("--liger", action="store_true", help="for benchmarks.race: with Liger's kernels")
    parser.add_argument("--long", action="store_true", help="for benchmarks.dispatch: also a longer batch")
    parser.add_argument("--variants", action="store_true", help="for benchmarks.dispatch: also skewed, and looped")
    parser.add_argument("--send-only", action="store_true", help="for benchmarks.dispatch: do not gather experts")
    parser.add_argument("--cap", type=float, metavar="GIB", help="limit this rank's GPU memory")
    return parser.parse_args()


def pose(world: int) -> None:
    """As rank 0 of a world whose collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ["WORLD_SIZE"] = str(world)
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())


def configure(options: argparse.Namespace, zero3: dict[str, Any]) -> Any:
    """Returns the object that holds the engine's settings."""
    if options.simulate:
        pose(options.simulate)
    if options.cap:
        torch.cuda.set_per_process_memory_fraction(min(1, options.cap * meters.GIB / torch.cuda.mem_get_info()[1]))
    if options.engine == "none":
        return dist.init_process_group("gloo")
    if options.engine == "zero3":
        import deepspeed

        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
        deepspeed.init_distributed("nccl" if DEVICE == "cuda" else "gloo")
        return tf.integrations.HfDeepSpeedConfig(zero3)
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState

    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    os.environ["FSDP_VERSION"] = options.engine[-1]
    if DEVICE == "cpu":  # accelerate would not shard the model.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        PartialState(cpu=True)._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    resharding = {"reshard_after_forward": True} if options.engine == "fsdp2" else {"sharding_strategy": "FULL_SHARD"}
    return Accelerator(
        fsdp_plugin=FullyShardedDataParallelPlugin(auto_wrap_policy="transformer_based_wrap", **resharding)
    )


def config_of(options: argparse.Namespace) -> dict[str, Any]:
    return json.loads((options.checkpoint / "config.json").read_text())


def load(options: argparse.Namespace) -> Any:
    quantization = tf.BitsAndBytesConfig(
        load_in_4bit=options.bits == 4,
        load_in_8bit=options.bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=options.storage,
        bnb_4bit_use_double_quant=options.double_quant,
    )
    config = config_of(options)
    settings = {"quantization_config": tf.EetqConfig() if options.eetq else quantization}
    return tf.AutoModelForCausalLM.from_pretrained(
        options.checkpoint, torch_dtype=torch.bfloat16, **{} if "quantization_config" in config else settings
    )


def add_lora(model: Any, recompute: bool, on_device: bool = False, **settings: Any) -> Any:
    """peft draws an adapter on the CPU, which takes a minute for billions of values."""
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.enable_input_require_grads()
    torch.manual_seed(0)
    with torch.device(DEVICE if on_device else "cpu"):
        model = peft.get_peft_model(model, peft.LoraConfig(**settings)).train()
    for adapter in model.parameters():
        if adapter.requires_grad:
            adapter.data = adapter.data.bfloat16()
    return model


def prepare(model: Any, engine: str, holder: Any) -> tuple[Any, Callable[[torch.Tensor], None]]:
    """The model to call, and what to do with its loss."""

    def adamw(model: Any) -> Any:
        return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)

    if engine == "zero3":
        import deepspeed

        model = optimizer = deepspeed.initialize(model=model, optimizer=adamw(model), config=holder.config)[0]
    elif engine == "fsdp2":
        model, optimizer = holder.prepare(model, adamw(model))
    else:
        if engine == "fsdp1":
            holder.state.fsdp_plugin.auto_wrap_policy = peft.utils.other.fsdp_auto_wrap_policy(model)
            model = holder.prepare(model)
        optimizer = adamw(model)

    def update(loss: torch.Tensor) -> None:
        model.backward(loss) if engine == "zero3" else loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, update


def take_step(model: Any, update: Callable[[torch.Tensor], None], tokens: int) -> tuple[float, float]:
    """Its seconds and its loss."""
    ids = torch.randint(1000, (1, tokens), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    start = meters.now()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    update(loss)
    return meters.now() - start, loss.item()


def measure(options: argparse.Namespace) -> dict[str, Any]:
    meters.wait_for_turn(options.reports)
    holder = configure(options, ZERO3)
    if options.cold and dist.get_rank() == 0:
        meters.evict(options.checkpoint)
    start, host = meters.now(), meters.HostWatch()
    try:
        model = load(options)
    except RuntimeError as error:
        if not options.cap:
            raise
        return {"error": type(error).__name__}
    figures: dict[str, Any] = {} if options.simulate else {"load_s": round(meters.now() - start, 2)}
    figures |= {"read": host.read(), "host": host.anonymous(), **meters.gpu_memory("load")}
    if options.load_only:
        return figures

    model = add_lora(model, options.recompute, r=8, target_modules=["q_proj", "v_proj"])
    start = meters.now()
    model, update = prepare(model, options.engine, holder)
    figures |= {"prepare_s": round(meters.now() - start, 2), "host": host.anonymous(), **meters.gpu_memory("engine")}
    if losses := [take_step(model, update, 128)[1] for _ in range(options.steps)]:
        figures |= {"first_loss": round(losses[0], 4), **meters.gpu_memory("step")}
    return figures


def main(measure: Callable[[argparse.Namespace], dict[str, Any]]) -> None:
    options = parse()
    if options.patched:
        import quantshard

        quantshard.apply_patches(skip=options.skip, quantize_experts=options.quantize_experts)
    for name in (*LAZY_IMPORTS, *["deepspeed"] * (options.engine == "zero3")):
        importlib.import_module(name)
    figures = measure(options)
    (options.reports / f"{dist.get_rank()}.json").write_text(json.dumps(figures))
    dist.barrier()
    os._exit(0)  # NCCL's teardown takes seconds.


if __name__ == "__main__":
    main(measure)
