"""Builds a model on the meta device, from its config alone."""

import itertools
from typing import Any

from quantshard.cli import limits
from quantshard.errors import CommandError, one_line


def known_class(names: list[str] | None) -> Any:
    """The first of these classes that transformers has, or None."""
    import transformers

    return next((getattr(transformers, name) for name in names or () if hasattr(transformers, name)), None)


def build(config: Any, name: str, model_class: Any = None) -> Any:
    """Build `model_class`, which may be an Auto class, or by default the config's own. `name` is for messages."""
    import torch

    module_count = itertools.count(1)

    def count_module(*_: object) -> None:
        if next(module_count) > limits.MODULES:
            raise ValueError(f"it has more than the limit of {limits.MODULES:,} modules")

    try:
        model_class = model_class or _default_class(config)
        with torch.device("meta"), torch.nn.modules.module.register_module_module_registration_hook(count_module):
            if hasattr(model_class, "_from_config"):
                is_text_model = isinstance(getattr(config, "text_config", None), model_class.config_class)
                model = model_class._from_config(config.text_config if is_text_model else config)
            else:
                model = model_class.from_config(config, trust_remote_code=_is_remote(config))
        model.tie_weights()
    except Exception as error:
        raise CommandError(f"the config of {name} does not describe a model: {one_line(error)}") from error
    return model


def _is_remote(config: Any) -> bool:
    """Whether the config's class comes from the model's own code."""
    return not type(config).__module__.startswith("transformers.")


def _default_class(config: Any) -> Any:
    """The class that the config names, or else the Auto class that fits it best."""
    import transformers

    if _is_remote(config):
        classes = {auto: own for auto, own in config.auto_map.items() if auto.startswith("AutoModel")}
        is_named = {auto: own.rpartition(".")[2] in (config.architectures or ()) for auto, own in classes.items()}
        return getattr(transformers, max(classes, key=lambda auto: (is_named[auto], "LM" in auto, len(auto))))
    # Kimi-K2.5 and Step-3.7 name a class that transformers has under another name.
    autos = (getattr(transformers, name, None) for name in ("AutoModelForCausalLM", "AutoModelForImageTextToText"))
    fitting = (auto for auto in autos if auto and type(config) in auto._model_mapping)
    return known_class(config.architectures) or next(fitting, transformers.AutoModel)
