"""TRL's weight sync gives vLLM the policy that is trained on a quantized model, and leaves that model sharded."""

import sys
from typing import Any

from torch import nn

from quantshard.engines import access
from quantshard.errors import UnsupportedSetupError
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, after, patcher

_GENERATION = "trl.generation.vllm_generation"
_CURRENT = "trl>=1.20"


def _note_output_dir(self: Any) -> None:
    """The sync sees only the accelerator. A server is likeliest to share the folder of the checkpoints."""
    self.accelerator.trainer_output_dir = self.args.output_dir


def _init_vllm(proceed: Proceed, self: Any) -> None:
    if not (quantized_weights(self.model) and hasattr(self.model, "get_base_model")):
        return proceed()
    from quantshard.sync.policy import PolicySync, is_stored_quantized
    from quantshard.sync.receivers import Colocated, Server

    if self._dist.is_fsdp and self._dist.fsdp_version == 1:
        raise UnsupportedSetupError("A quantized model cannot be sent to vLLM under FSDP1. Use FSDP2 or ZeRO-3.")
    receivers: list[Server | Colocated] = []

    def start_colocated(llm_class: Any, **options: Any) -> object:
        receivers.append(engine := Colocated(llm_class, self.model, is_stored_quantized(self.model), options))
        return engine.llm

    with patcher.wrapping_each([(sys.modules[_GENERATION], "LLM", start_colocated)]):
        proceed()
    if self.mode == "server" and self.accelerator.is_main_process:
        receivers.append(Server(self.vllm_client))
    folder = getattr(self.accelerator, "trainer_output_dir", None) or "."
    self.policy_sync = PolicySync(self.model, next(iter(receivers), None), self.accelerator.device, folder)


def _sync_weights(proceed: Proceed, self: Any) -> None:
    """TRL still wakes vLLM and resets its cache. In between, it finds no tensors of its own to send."""
    if not (sync := vars(self).get("policy_sync")):
        return proceed()

    def send_instead() -> tuple[()]:
        sync.send()
        return ()

    client = vars(self).get("vllm_client")
    with (
        patcher.overriding(self, _iter_named_params=send_instead, _weight_metadata=[]),
        patcher.wrapping_each([(client, "update_named_params", _unless_empty)]),
    ):
        proceed()


def _unless_empty(send: Proceed, metadata: list[object], named_params: object) -> None:
    if metadata:
        send(metadata, named_params)


def _require_adapter_sync(proceed: Proceed, model: nn.Module) -> object:
    """The asynchronous trainer has an adapter sync of its own. Its other way would send packed bytes as weights."""
    if not (sends_adapter := proceed()) and quantized_weights(model):
        raise UnsupportedSetupError(
            "AsyncGRPOTrainer can send vLLM only the adapter of a quantized model. Use a plain LoRA, and a server "
            "with --enable-lora and one replica. Or use GRPOTrainer, which can send tensors. With "
            "`--skip trl_keep_packed`, TRL dequantizes an FP8 or MXFP4 checkpoint."
        )
    return sends_adapter


def _refuse_old_sync(self: Any) -> None:
    """Older releases merge into the packed weights in place, or send their bytes."""
    uses_vllm = type(self).__module__.startswith("trl.") and getattr(self.args, "use_vllm", False)
    if uses_vllm and any(each.packing or access.is_sharded(each.tensor) for each in quantized_weights(self.model)):
        raise UnsupportedSetupError(f"This TRL would send vLLM a quantized model's packed bytes. Install {_CURRENT}.")


_TRAINER = "transformers.trainer:Trainer.__init__"

PATCH = Patch(
    module=__name__,
    symptom="TRL's weight sync sends vLLM packed bytes as weights, fails, or gathers the whole model on every rank",
    links=("huggingface/trl#3466", "huggingface/trl#5188"),
    needs=("peft", "accelerate"),
    uses=("transformers.integrations.deepspeed:_hf_deepspeed_config_weak_ref",),
    requires=("save_gathered_adapter", "record_base"),
    proposed_to="trl",
    hooks=(
        after(_TRAINER, _note_output_dir, _CURRENT),
        Hook(f"{_GENERATION}:VLLMGeneration._init_vllm", _init_vllm, _CURRENT),
        Hook(f"{_GENERATION}:VLLMGeneration.sync_weights", _sync_weights, _CURRENT),
        Hook("trl.trainer.async_grpo_trainer:select_adapter_sync", _require_adapter_sync, _CURRENT),
        after(_TRAINER, _refuse_old_sync, "trl<1.20"),
    ),
)
