"""Under an engine, TRL's trainers leave an FP8 or MXFP4 checkpoint packed if they only train an adapter on it."""

from quantshard.loading.from_pretrained import FROM_PRETRAINED
from quantshard.loading.stock_or_packed import prefers_packed
from quantshard.lora.linears import setting_that_rewrites_weights
from quantshard.patching import Hook, Patch, Proceed, scope
from trl_ext import _model_loads


def _from_pretrained(proceed: Proceed) -> object:
    request = _model_loads.current_request.get()
    if request is None or request.has_own_quantization or request.peft_config is None:
        return proceed()
    with scope.setting(prefers_packed, setting_that_rewrites_weights(request.peft_config) is None):
        return proceed()


PATCH = Patch(
    module=__name__,
    symptom="TRL dequantizes an FP8 or MXFP4 checkpoint, even for a LoRA",
    needs=(_model_loads.NEEDS, "peft"),
    requires=("shard_quantized_checkpoints",),
    proposed_to="trl",
    hooks=(*_model_loads.HOOKS, Hook(FROM_PRETRAINED, _from_pretrained)),
)
