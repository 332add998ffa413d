"""With `cpu_ram_efficient_loading`, keep only this rank's share of a 4-bit model until FSDP takes it."""

from quantshard.engines.fsdp import fsdp2
from quantshard.loading.from_pretrained import load_for
from quantshard.loading.load import sharded_load
from quantshard.patching.patch import Hook, Patch, Proceed


def _keeps_weights(proceed: Proceed) -> object:
    """The loader asks this only to pick the ranks that keep what they read. Here each keeps a share."""
    return sharded_load() is not None or proceed()


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP, ranks load the whole quantized model despite cpu_ram_efficient_loading",
    links=("huggingface/transformers#31721", "huggingface/transformers#33154"),
    needs=("accelerate",),
    optional=("bitsandbytes",),
    extends=("fsdp1_packed_weights", "fsdp2_packed_weights"),
    landed=("transformers.integrations.sharded_loading:_fsdp_layout",),
    hooks=(
        *load_for(fsdp2.FSDP2, scales_patch="fsdp_shard_scales"),  # Shares that are cut for FSDP2 serve FSDP1 too.
        Hook("transformers.modeling_utils:is_local_dist_rank_0", _keeps_weights, "transformers>=4.45,<5"),
    ),
)
