"""Loading an adapter onto a model with disk offload does not overwrite the model's checkpoint.

peft rewrites the offloaded files with renamed keys, and gives the copies new paths only inside the Hub's cache.
"""

import functools
import os
import tempfile
from typing import Any

from quantshard.patching import Hook, Patch, Proceed, patcher


def _update_offload(proceed: Proceed, offload_index: dict[str, dict[str, Any]]) -> object:
    from peft import peft_model

    entries = (offload_index or {}).values()
    originals, copies = {os.path.abspath(entry["safetensors_file"]) for entry in entries}, dict[str, str]()
    folder = functools.cache(lambda: tempfile.mkdtemp(prefix="peft-offload-", dir=os.getcwd()))  # Where peft offloads.

    def save_a_copy(save: Proceed, tensors: dict[str, Any], filename: str, **options: object) -> None:
        if os.path.abspath(filename) in originals:
            copies[filename] = os.path.join(folder(), os.path.basename(filename))
        save(tensors, copies.get(filename, filename), **options)

    with patcher.wrapping(peft_model, "safe_save_file", save_a_copy):
        result = proceed()
    for entry in entries:
        entry["safetensors_file"] = copies.get(entry["safetensors_file"], entry["safetensors_file"])
    return result


PATCH = Patch(
    module=__name__,
    symptom="With disk offload, loading an adapter overwrites a base model that has a relative path",
    uses=("peft.peft_model:safe_save_file",),
    landed=("peft.peft_model:_get_offload_copy_path",),
    hooks=(Hook("peft.peft_model:PeftModel._update_offload", _update_offload),),
)
