"""How much of a real fine-tune each way of merging keeps: python -m benchmarks.merge_quality SCRATCH

Stock transformers opens every result, and its weights are scored in float32 on held-out text.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as tf

from benchmarks import fine_tunes
from quantshard import cli


def _values(base: str, source: str | Path) -> Any:
    """A plain bfloat16 model with the values that a checkpoint has once it is loaded like `base`."""
    model = fine_tunes.load(base, source)
    model = model.dequantize() if base == "nf4" else model
    plain = tf.AutoModelForCausalLM.from_pretrained(fine_tunes.MODEL, dtype=torch.bfloat16)
    plain.load_state_dict(model.state_dict())
    return plain


def _requantized(model: Any, base: str, folder: Path) -> Any:
    """The model, quantized anew by the format's own library."""
    if base == "nf4":
        model.save_pretrained(folder)
    else:
        fine_tunes.save_quantized(model, base, folder)
    return _values(base, folder)


def _results(base: str, source: str, adapter: Path, scratch: Path) -> Iterator[tuple[str, Any]]:
    """The merged models. peft's are merged into the 16-bit original if there is one, as its manual does."""

    def by_peft(model: Any) -> Any:
        return peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()

    yield "peft", by_peft(_values("bf16" if base == "nf4" else base, source))
    for name, loaded_as in {"16bit": "bf16", "same": base, "fp8": "fp8"}.items():
        if (base, name) in [("bf16", "same"), ("fp8", "fp8")]:
            continue
        with tempfile.TemporaryDirectory(dir=scratch) as folder, contextlib.redirect_stdout(sys.stderr):
            cli.main(["merge", source, str(adapter), f"{folder}/out", "--format", name])
            yield name, _values(loaded_as, f"{folder}/out")
            if name != "16bit":
                yield f"{name}-plain", _requantized(by_peft(_values(base, source)), loaded_as, Path(folder, "plain"))


@torch.no_grad()
def _score(model: Any) -> tuple[float, torch.Tensor]:
    """The loss on the held-out rows, and the log-probabilities."""
    rows = fine_tunes.rows()[1]
    output = model.float().eval()(input_ids=rows, labels=rows)
    return output.loss.item(), output.logits.log_softmax(-1)


def measure(base: str, steps: int, scratch: Path) -> dict[str, Any]:
    """The losses before and after training, and each result's share of that gain and KL divergence."""
    source, adapter = fine_tunes.checkpoint(base, scratch), fine_tunes.adapter(base, steps, scratch)
    untrained = _score(model := _values(base, source))[0]
    trained, expected = _score(peft.PeftModel.from_pretrained(model, adapter))
    figures: dict[str, Any] = {"untrained": round(untrained, 3), "trained": round(trained, 3)}
    for name, model in _results(base, source, adapter, scratch):
        loss, found = _score(model)
        divergence = found.neg_().add_(expected).mul_(expected.exp()).sum(-1).mean().item()
        figures[name] = {"share": round((untrained - loss) / (untrained - trained), 3), "kl": round(divergence, 4)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="keeps the bases and the adapters for another run")
    parser.add_argument("--bases", nargs="+", choices=fine_tunes.BASES, default=fine_tunes.BASES)
    parser.add_argument("--results", type=Path, help="a JSON file to add the figures to")
    options = parser.parse_args()
    for base in options.bases:
        for steps in fine_tunes.STEPS:
            figures = measure(base, steps, options.scratch)
            print(base, steps, json.dumps(figures), flush=True)
            if options.results:
                results = json.loads(options.results.read_text()) if options.results.exists() else {}
                results[f"merge-quality/{base}/{steps}"] = figures
                options.results.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
