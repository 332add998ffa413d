"""`make demo`: runs examples/finetune.py on two ZeRO-3 ranks, and checks what it leaves behind.

Whatever the libraries print goes to a log beside the adapter, and is shown only after a failure.
"""

import gc
import importlib
import json
import logging
import os
import runpy
import sys
import warnings
from pathlib import Path
from typing import Any, TextIO

import torch

from tools import launch

EXAMPLES = Path(__file__).parents[1] / "examples"


def _log_of(output: str) -> Path:
    return Path(output, "demo.log")


def _divert_libraries(output: str) -> TextIO:
    """Sends stdout and stderr to the log, including native code's output. Returns the original stdout."""
    screen = os.fdopen(os.dup(1), "w", buffering=1)
    with _log_of(output).open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    return screen


def _show_progress(screen: TextIO) -> None:
    """Shows Trainer's losses and quantshard's own messages on `screen`."""
    from transformers import PrinterCallback

    def on_log(self: object, args: object, state: Any, control: object, logs: Any, **others: object) -> None:
        if "loss" in logs:
            print(f"  step {state.global_step:>2} of {state.max_steps}: loss {logs['loss']:.2f}", file=screen)

    def show_warning(message: object, *place: Any) -> None:
        print(message, file=screen if str(message).startswith("quantshard") else sys.stderr)

    PrinterCallback.on_log, warnings.showwarning = on_log, show_warning  # type: ignore[assignment]
    logging.getLogger("quantshard").addHandler(logging.StreamHandler(screen))


def _tensor_mebibytes() -> float:
    """The memory that all live tensors take, in MiB."""
    gc.collect()
    tensors = (value for value in gc.get_objects() if issubclass(type(value), torch.Tensor) and not value.is_meta)
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()) / 2**20


def _held_after_loading(job: dict[str, Any]) -> float:
    """How many MiB this rank holds after loading the example's model."""
    from transformers import AutoModelForCausalLM

    before, settings = _tensor_mebibytes(), {"dtype": job["dtype"], "quantization_config": job["quantization"]}
    model = AutoModelForCausalLM.from_pretrained(job["options"].model, **settings)
    held = _tensor_mebibytes() - before
    del model
    return held


def _rank(output: str, arguments: list[str]) -> None:
    """Runs one rank of the demo, and writes its figures to a JSON file in `output`."""
    import quantshard

    screen, rank = _divert_libraries(output), int(os.environ["RANK"])
    if rank == 0:
        _show_progress(screen)
    if not torch.cuda.is_available():  # Saves a minute of compiling an op that is only an optimisation.
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
    script = str(EXAMPLES / "finetune.py")
    sys.argv = [script, "--deepspeed", str(EXAMPLES / "zero3.json"), "--output", output, *arguments]
    job = runpy.run_path(script, run_name="__main__")
    trainer = job["trainer"]
    assert all(hasattr(parameter, "ds_id") for parameter in trainer.model.parameters()), "ZeRO-3 was not active"
    logging.getLogger("quantshard").setLevel(logging.WARNING)
    if rank == 0:
        print("Loading it again, with and without the patches, to compare", file=screen)
    patched = _held_after_loading(job)
    with quantshard.disabled():
        stock = _held_after_loading(job)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    Path(output, f"rank{rank}.json").write_text(json.dumps({"stock": stock, "patched": patched, "losses": losses}))


def _open_with_stock_peft(output: str) -> None:
    _divert_libraries(output)
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(PeftConfig.from_pretrained(output).base_model_name_or_path)
    adapter = (value for name, value in PeftModel.from_pretrained(base, output).named_parameters() if "lora_" in name)
    assert all(value.any() for value in adapter), "the adapter is empty"


def _launch(world: int, role: str, output: str, *arguments: str) -> None:
    if not launch.run(world, ["-m", "tools.demo", role, output, *arguments], 1800):
        log = _log_of(output)
        raise SystemExit(f"{log.read_text(errors='replace')[-4000:]}\nThe demo failed. The full log is in {log}.")


def main(output: str = "outputs/adapter", *arguments: str) -> None:
    Path(output).mkdir(parents=True, exist_ok=True)
    _log_of(output).write_text("")
    place = "GPU" if torch.cuda.is_available() else "CPU"
    print(f"Fine-tuning in 4 bits on 2 ZeRO-3 ranks ({place}). The first run downloads the model.", flush=True)
    _launch(2, "--rank", output, *arguments)
    print("\nWeights held after from_pretrained")
    for rank in range(2):
        path = Path(output, f"rank{rank}.json")
        report = json.loads(path.read_text())
        path.unlink()
        print(f"  rank {rank}: {report['patched']:.0f} MiB (stock: {report['stock']:.0f} MiB)")
    print(f"Loss: {report['losses'][0]:.2f} -> {report['losses'][-1]:.2f}", flush=True)
    assert report["losses"][-1] < report["losses"][0], "the loss did not fall"
    _launch(1, "--check", output)
    print(f"Stock peft loads the adapter in {output}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        _rank(sys.argv[2], sys.argv[3:])
    elif sys.argv[1:2] == ["--check"]:
        _open_with_stock_peft(sys.argv[2])
    else:
        main(*sys.argv[1:])
