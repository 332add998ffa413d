"""Under ZeRO-3 or FSDP, a quantized model loads onto this rank's own device."""

from quantshard import errors, log
from quantshard.distributed import devices_in, own_device
from quantshard.engines.fsdp import common as fsdp
from quantshard.engines.zero3 import engine as zero3
from quantshard.loading.from_pretrained import FROM_PRETRAINED
from quantshard.loading.zero_init import loads_quantized
from quantshard.patching import Hook, Patch, Proceed, scope

_QUANTIZERS = ("Bnb4BitHfQuantizer", "Bnb8BitHfQuantizer", "AwqQuantizer", "EetqHfQuantizer")


def _under_engine() -> bool:
    return not scope.is_disabled() and (zero3.ZERO3.is_configured() or fsdp.is_in_use())


def _default_map(proceed: Proceed, device_map: object) -> object:
    """Without a `device_map`, loads onto this rank's device. transformers would take the current GPU."""
    if device_map is None and _under_engine():
        device = own_device()
        device_map = {"": device.index if device.type == "cuda" else str(device)}
    return proceed(device_map=device_map)


def _accept_device_map(proceed: Proceed, **options: object) -> object:
    """Accepts a `device_map` that means this rank's own device, and refuses one that would spread the model."""
    if (device_map := options.get("device_map")) is None or not _under_engine() or not loads_quantized(options):
        return proceed()
    own, devices = own_device(), devices_in(device_map)
    if is_automatic := isinstance(device_map, str) and devices == {device_map}:
        log.warn_once(f'under ZeRO-3 or FSDP, device_map="{device_map}" is taken to mean this rank\'s own device.')
    elif len(devices) > 1 or (devices != {own} and zero3.ZERO3.is_configured()):
        raise errors.UnsupportedSetupError(
            f"device_map names {', '.join(sorted(map(str, devices)))}, but under ZeRO-3 or FSDP each rank loads onto "
            f"its own device, here {own}. Leave device_map out; to offload, use the engine's settings."
        )
    if zero3.ZERO3.is_configured():  # transformers refuses both arguments there, and sets the second itself.
        return proceed(**dict.fromkeys(options.keys() & {"device_map", "low_cpu_mem_usage"}))
    return proceed(device_map={"": str(own)} if is_automatic else device_map)


PATCH = Patch(
    module=__name__,
    symptom="ZeRO-3 refuses every device_map, and a rank that has not set its device quantizes on GPU 0",
    links=("huggingface/transformers#30770",),
    landed=("transformers.integrations.accelerate:set_rank_device_map",),
    hooks=(
        *(Hook(f"transformers.quantizers.auto:{name}.update_device_map", _default_map) for name in _QUANTIZERS),
        Hook(FROM_PRETRAINED, _accept_device_map),
    ),
)
