"""The steps of a QLoRA job, as they run on a rank. They use only the libraries' public API."""

import contextlib
import hashlib
import inspect
import os
from importlib import metadata
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers as tf
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_BITSANDBYTES = next((each.version for each in metadata.distributions(name="bitsandbytes")), "")
_ONLY_UINT8 = DEVICE == "cpu" and _BITSANDBYTES.startswith("0.46.")  # For its CPU kernels.


def load(path, *, bits=4, storage="bfloat16", dtype="bfloat16", double=False, quant_type="nf4", skip=None, **kwargs):
    """`bits=None` adds no quantization config. `auto` names the class to load with.

    A folder from `formats.published` is loaded as it is under an engine. Elsewhere its twin stands in for it.
    """
    dtype = getattr(torch, dtype)
    if Path(path, "twin").is_dir():
        bits, is_sharded = None, is_deepspeed_zero3_enabled() or os.getenv("FSDP_CPU_RAM_EFFICIENT_LOADING")
        if not is_sharded:
            path, kwargs = f"{path}/twin", {"device_map": DEVICE, **kwargs}
        elif Path(path, "eetq").exists():
            kwargs.setdefault("quantization_config", tf.EetqConfig())
    if bits:
        kwargs["quantization_config"] = tf.BitsAndBytesConfig(
            load_in_4bit=bits == 4,
            load_in_8bit=bits == 8,
            bnb_4bit_quant_type=quant_type,
            bnb_4bit_compute_dtype=kwargs.pop("compute_dtype", dtype),
            bnb_4bit_quant_storage="uint8" if _ONLY_UINT8 else storage,
            bnb_4bit_use_double_quant=double,
            llm_int8_skip_modules=skip,
        )
    kwargs["torch_dtype" if tf.__version__.startswith("4.") else "dtype"] = dtype
    return getattr(tf, kwargs.pop("auto", "AutoModelForCausalLM")).from_pretrained(path, **kwargs)


def add_lora(model, dtype="bfloat16", **options):
    """A seeded adapter that is not a no-op."""
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, **options}
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(getattr(torch, dtype))
    return model.train()


def enable_checkpointing(model, kind):
    if kind:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
        model.enable_input_require_grads()


def batch(seed=1, length=16):
    ids = torch.randint(1, 99, (1, length), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    return {"input_ids": ids, "labels": ids}


def loss_of(model, seed=1):
    # Older DeepSpeed engines do not pass on the attributes that peft's model takes from its base.
    if getattr(getattr(model, "module", model), "main_input_name", None) == "pixel_values":
        image = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
        return model(pixel_values=image, labels=torch.tensor([1], device=DEVICE)).loss
    return model(**batch(seed), use_cache=False).loss


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def train_plainly(model, steps=2, optimizer=None, backward=torch.Tensor.backward):
    """The losses of a few steps of a plain torch loop, with SGD unless an optimizer is given."""
    optimizer = optimizer or torch.optim.SGD(trainable(model), lr=0.05)
    losses = []
    for _ in range(steps):
        loss = loss_of(model)
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def digest(tensor):
    """A string with the tensor's dtype, shape and a hash of its bytes."""
    data = tensor.detach().clone().as_subclass(torch.Tensor).reshape(-1).cpu()
    raw = data.view(torch.uint8).numpy().tobytes() if data.numel() else b""
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha1(raw).hexdigest()}"


def gathered(parameters, **options):
    """A context in which those of the parameters that ZeRO-3 has partitioned are all-gathered."""
    parameters = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not parameters:
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameters, **options)


def bits_of(model):
    """A digest of every weight and scale, gathering what ZeRO-3 has partitioned."""
    with contextlib.ExitStack() as stack:
        for parameter in model.parameters():  # Older DeepSpeed gathers several at once unreliably.
            stack.enter_context(gathered([parameter]))
        return {key: digest(value) for key, value in model.state_dict().items()}


def on_rank0(function, *args, **kwargs):
    """Run on rank 0 while the others wait."""
    try:
        return function(*args, **kwargs) if dist.get_rank() == 0 else None
    finally:
        dist.barrier()


def accepted(function, **kwargs):
    """The keyword arguments that this release of `function` has."""
    return {key: value for key, value in kwargs.items() if key in inspect.signature(function).parameters}
