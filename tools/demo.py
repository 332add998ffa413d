"""`make demo`: runs examples/finetune.py on two ZeRO-3 ranks, and checks what it leaves behind."""

import gc
import importlib
import json
import runpy
import sys
from pathlib import Path

import torch

from tools import launch

EXAMPLES = Path(__file__).parents[1] / "examples"


def _tensor_mebibytes() -> float:
    gc.collect()
    tensors = (value for value in gc.get_objects() if issubclass(type(value), torch.Tensor) and not value.is_meta)
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()) / 2**20


def _held_after_loading(name: str) -> float:
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    before = _tensor_mebibytes()
    quantization = BitsAndBytesConfig(load_in_4bit=True)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, quantization_config=quantization)
    held = _tensor_mebibytes() - before
    del model
    return held


def _rank(output: str, arguments: list[str]) -> None:
    import quantshard

    if not torch.cuda.is_available():  # Saves a minute of compiling an op that is only an optimisation.
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
    script = str(EXAMPLES / "finetune.py")
    sys.argv = [script, "--deepspeed", str(EXAMPLES / "zero3.json"), "--output", output, *arguments]
    job = runpy.run_path(script, run_name="__main__")
    trainer, name = job["trainer"], job["options"].model
    assert all(hasattr(parameter, "ds_id") for parameter in trainer.model.parameters()), "ZeRO-3 was not active"
    patched = _held_after_loading(name)
    with quantshard.disabled():
        stock = _held_after_loading(name)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    report = {"stock": stock, "patched": patched, "losses": losses}
    Path(output, f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(report))


def main(output: str = "outputs/adapter", *arguments: str) -> None:
    from peft import AutoPeftModelForCausalLM

    if not launch.run(2, ["-m", "tools.demo", "--rank", output, *arguments], 1800):
        raise SystemExit("the fine-tune failed")
    print("\nWeights held after from_pretrained")
    for rank in range(2):
        path = Path(output, f"rank{rank}.json")
        report = json.loads(path.read_text())
        path.unlink()
        print(f"  rank {rank}: {report['patched']:.0f} MiB (stock: {report['stock']:.0f} MiB)")
    print("Loss:", " -> ".join(f"{loss:.2f}" for loss in report["losses"]))
    assert report["losses"][-1] < report["losses"][0], "the loss did not fall"
    model = AutoPeftModelForCausalLM.from_pretrained(output)
    assert all(value.any() for name, value in model.named_parameters() if "lora_" in name), "the adapter is empty"
    print(f"Stock peft loads the adapter in {output}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        _rank(sys.argv[2], sys.argv[3:])
    else:
        main(*sys.argv[1:])
