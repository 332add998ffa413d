"""An adapter's settings, and the refusal of those whose merge is not a plain LoRA's."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import Version

from quantshard.errors import CommandError
from quantshard.json_file import read_json

_UNDERSTOOD = """
    alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode init_lora_weights init_weights layers_pattern layers_to_transform loftq_config
    lora_alpha lora_bias lora_dropout megatron_core merge_weights modules_to_save modules_to_tie peft_type peft_version
    qalora_group_size r rank_pattern revision runtime_config target_modules target_modules_to_tie target_parameters
    task_type token_indices trainable_token_indices use_dora use_rslora
""".split()  # noqa: SIM905
"""Any other setting that is on names a variant, perhaps of a later peft."""
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_WAY_OUT = "Use peft's merge_and_unload, if it has one for that."


class AdapterConfig:
    def __init__(self, folder: Path, name: str) -> None:
        if not (path := folder / "adapter_config.json").is_file():
            raise CommandError(f"{name} has no adapter_config.json")
        self.fields = fields = read_json(path)
        if (kind := fields.get("peft_type")) not in ("LORA", "TRAINABLE_TOKENS"):
            raise CommandError(f"{name} is a {kind} adapter, and only LoRA and its kin can be merged. {_WAY_OUT}")
        for setting in sorted(fields.keys() - _UNDERSTOOD):
            if fields[setting] and not setting.startswith(("_", "unsloth_")):
                raise CommandError(f"{name} has {setting}, which cannot be merged. {_WAY_OUT}")
        start = fields.get("init_lora_weights", True)
        if (start.lower() if isinstance(start, str) else start) not in _KEEP_THE_BASE:
            raise CommandError(
                f"{name} has init_lora_weights={start!r}, so it may belong to a changed base. Save it as a plain "
                "LoRA, with path_initial_model_for_weight_conversion, or use peft's merge_and_unload."
            )

        for setting, value in self._numbers():
            if not isinstance(value, int | float) or ("alpha" not in setting and value < 1):
                raise CommandError(f"{path} has {value!r} for {setting}, which must be a positive number")

    def _numbers(self) -> list[tuple[str, Any]]:
        plain = [(name, self.fields[name]) for name in ("r", "lora_alpha") if name in self.fields]
        return plain + [
            (name, each) for name in ("rank_pattern", "alpha_pattern") for each in (self.get(name) or {}).values()
        ]

    def get(self, setting: str) -> Any:
        return self.fields.get(setting)

    def rank(self, path: str) -> int:
        return _by_pattern(self.get("rank_pattern"), path, self.fields.get("r", 8))

    def scaling(self, path: str) -> float:
        alpha, rank = _by_pattern(self.get("alpha_pattern"), path, self.fields.get("lora_alpha", 8)), self.rank(path)
        return alpha / (math.sqrt(rank) if self.get("use_rslora") else rank)

    def targets_parameter(self, key: str) -> bool:
        return any(f".{key}".endswith(f".{target}") for target in self.get("target_parameters") or ())

    def saves_module_of(self, key: str) -> bool:
        """Whether peft trained a copy of the module that has this parameter."""
        return any(f"{name}." in key for name in self.get("modules_to_save") or ())

    def token_indices(self, path: str) -> list[int] | None:
        indices = self.get("trainable_token_indices") or self.get("token_indices")
        if isinstance(indices, dict):
            return next((each for name, each in indices.items() if path.endswith(name)), None)
        return indices

    def reads_stack_inputs_first(self, is_transposed: bool) -> bool:
        """`is_transposed` is that attribute of the experts. peft has changed its mind twice about what it means."""
        release = Version((self.get("peft_version") or "0").partition("@")[0]).release
        return True if release < (0, 19) else not is_transposed if release == (0, 19, 0) else is_transposed


def _by_pattern(patterns: Mapping[str, Any] | None, path: str, default: Any) -> Any:
    matches = (value for pattern, value in (patterns or {}).items() if re.match(rf"(.*\.)?({pattern})$", path))
    return next(matches, (patterns or {}).get(path, default))
