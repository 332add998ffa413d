"""With `cpu_ram_efficient_loading`, keep only this rank's share of a 4-bit model until FSDP takes it."""

from quantshard.engines import fsdp2
from quantshard.loading.from_pretrained import load_for
from quantshard.patch import Patch

PATCH = Patch(
    module=__name__,
    symptom="Under FSDP, every rank loads the whole quantized model despite cpu_ram_efficient_loading",
    links=("huggingface/transformers#31721", "huggingface/transformers#33154"),
    needs=("accelerate", "bitsandbytes"),
    fixed_in="transformers>=4.45,<5",
    requires=("fsdp1_packed_weights", "fsdp2_packed_weights"),
    landed="transformers.integrations.sharded_loading:FsdpLoader",
    hooks=load_for(fsdp2.FSDP2, scales_patch="fsdp_shard_scales"),  # Shares that are cut for FSDP2 serve FSDP1 too.
)
