"""unsloth's step on one GPU, with the job and the keys of `benchmarks.race`. It takes the options of `benchmarks.job`.

Its checkpointing keeps activations on the GPU, as ours does. Its default would move them to RAM.
"""

import importlib
import os
from pathlib import Path
from typing import Any

os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_DISABLE_AUTO_UPDATES="1", HF_HUB_OFFLINE="1")
unsloth = importlib.import_module("unsloth")  # It must be imported before the libraries that it changes.


def _add_tokenizer(folder: Path) -> None:
    """unsloth loads no model without one."""
    import tokenizers
    import transformers

    special = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
    words = tokenizers.models.WordLevel({token: index for index, token in enumerate(special.values())}, "<unk>")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **special).save_pretrained(
        folder
    )


def measure(options: Any) -> dict[str, Any]:
    import torch

    from benchmarks import job, race

    job.configure(options, {})
    _add_tokenizer(options.checkpoint)
    api, common = unsloth.FastLanguageModel, {"use_gradient_checkpointing": True, "max_seq_length": max(race.LENGTHS)}
    model, _ = api.from_pretrained(
        str(options.checkpoint), dtype=torch.bfloat16, load_in_4bit=True, fix_tokenizer=False, **common
    )
    model = api.get_peft_model(model, r=16, lora_dropout=0, **common)
    model.for_training()
    model, update = job.prepare(model, "none", None)
    forward = torch.autocast("cuda", torch.bfloat16)(model)
    return race.each_length(lambda tokens: job.take_step(forward, update, tokens)[0], options)


if __name__ == "__main__":
    importlib.import_module("benchmarks.job").main(measure)
