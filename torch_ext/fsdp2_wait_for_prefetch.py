"""FSDP2 waits for an all-gather that it prefetched and did not use, before it frees that buffer.

Backward prefetches frozen embeddings, which it never reaches. FSDP2 then hands a CUDA event to a generic stream,
which ignores it. With gradient accumulation the next forward pass reuses the buffer while that all-gather still writes
to it, and silently computes with wrong weights.
"""

from typing import Any

from quantshard.patching import Patch, before

_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"


def _wait_for_all_gather(self: Any) -> None:
    if (event := getattr(self._all_gather_result, "all_gather_event", None)) is not None:
        self.device_handle.current_stream().wait_event(event)


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP2 on a GPU, with frozen embeddings and accumulation, a forward pass may get wrong weights",
    fixed_in="torch<2.6",
    landed=(f"{_GROUP}._clear_mistargeted_unshard",),
    hooks=(before(f"{_GROUP}.finalize_backward", _wait_for_all_gather),),
)
