"""Builds a model on the meta device, from its config alone."""

import os
from typing import Any

from quantshard.planning import PlanError


def empty_model(name: str, trust_remote_code: bool) -> Any:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise PlanError(f"planning needs {error.name}, which is not installed") from error
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise PlanError(f"{name} has no config.json")
    if not os.path.exists(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise PlanError(f"no such folder: {name}")
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise PlanError(f"cannot read the config of {name}: {_one_line(error)}") from error
    try:
        with torch.device("meta"):
            model = _build(config)
        model.tie_weights()
    except Exception as error:
        raise PlanError(f"the config of {name} does not describe a model: {_one_line(error)}") from error
    return model


def _build(config: Any) -> Any:
    import transformers

    if not type(config).__module__.startswith("transformers."):
        names = [name for name in config.auto_map if name.startswith("AutoModel")]
        return getattr(transformers, max(names, key=len)).from_config(config, trust_remote_code=True)
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)._from_config(config)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (transformers.AutoModelForCausalLM if causal else transformers.AutoModel).from_config(config)


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    if "trust_remote_code" in text:
        return "it has code of its own; pass --trust-remote-code to run that code"
    return text if len(text) <= 200 else text[:200].rpartition(" ")[0] + " ..."
