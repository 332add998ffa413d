"""Every patch. Where two wrap the same function, the later one's wrapper is the outer."""

import importlib

from quantshard.patch import Hook, Patch

MODULES = (
    "bitsandbytes_ext.release_4bit_weights",
    "bitsandbytes_ext.release_8bit_weights",
    "bitsandbytes_ext.keep_partitioned_parameter",
    "deepspeed_ext.engine_partition_detection",
    "deepspeed_ext.keep_packed_bytes",
    "deepspeed_ext.nvme_packed_weights",
    "deepspeed_ext.checkpoint_scales",
    "transformers_ext.save_gathered_model",
    "deepspeed_ext.zero3_shard_scales",
    "accelerate_ext.fsdp1_packed_weights",
    "accelerate_ext.fsdp2_packed_weights",
    "accelerate_ext.fsdp2_sync_new_weights",
    "accelerate_ext.fsdp2_shared_embeddings",
    "accelerate_ext.fsdp_save_scales",
    "accelerate_ext.fsdp_shard_scales",
    "transformers_ext.zero3_init_skip",
    "transformers_ext.quantize_on_own_device",
    "transformers_ext.zero3_partition_on_load",
    "transformers_ext.fsdp_shard_on_load",
    "transformers_ext.quantize_experts",
    "transformers_ext.warn_unquantized_experts",
    "transformers_ext.read_own_share",
    "peft_ext.gather_for_adapter_init",
    "peft_ext.save_gathered_adapter",
    "transformers_ext.trainer_save_adapter",
    "accelerate_ext.fsdp_checkpoint_adapter",
    "peft_ext.merge_sharded_adapter",
)


def all_patches() -> dict[str, Patch]:
    importlib.import_module("quantshard.formats")
    patches = (importlib.import_module(name).PATCH for name in MODULES)
    return {patch.id: patch for patch in patches}


def agreement_hooks() -> tuple[Hook, ...]:
    """Hooks that go in with any selection of patches, so that ranks with different selections can tell."""
    from quantshard.loading.from_pretrained import HOOKS

    return HOOKS
