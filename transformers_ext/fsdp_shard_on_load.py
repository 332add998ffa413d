"""With `cpu_ram_efficient_loading`, each rank keeps only its shard of a 4-bit model until FSDP wraps it."""

from quantshard.engines.fsdp.common import FSDP
from quantshard.loading.from_pretrained import load_for
from quantshard.loading.load import sharded_load
from quantshard.patching import Hook, Patch, Proceed


def _keeps_weights(proceed: Proceed) -> object:
    """Makes every rank keep what it reads in a sharded load. transformers 4 would let only local rank 0 do so."""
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
        *load_for(FSDP, scales_patch="fsdp_shard_scales"),
        Hook("transformers.modeling_utils:is_local_dist_rank_0", _keeps_weights, "transformers>=4.45,<5"),
    ),
)
