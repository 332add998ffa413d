"""The jobs behind the files in this folder, which the release of each subfolder's name wrote on CPU ranks.

To record another release, copy `tests` and `tools` into its checkout and run `python -m tests.released.jobs NAME`.
"""

import contextlib
import inspect
import io
import json
import os
import re
import sys
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import quantshard
from quantshard.cli import main
from tests.support import experts, formats, fsdp, jobs, trainers
from tests.support.ranks import fresh_cpu_ranks

RUNS = ["zero3", "fsdp1", "fsdp2", "fsdp1_sharded", "fsdp2_sharded", "zero3_experts", "fsdp2_experts"]
"""An engine, then a sharded state dict or an adapter on packed experts. Earlier releases have only some."""


def printed_by(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(arguments)
    return output.getvalue()


def surface(folder):
    """What a program can rely on: each entry is a list that later releases may only add to."""
    found = {"names": sorted(quantshard.__all__), "patch ids": sorted(quantshard.status())}
    for name in quantshard.__all__:
        value = getattr(quantshard, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            found[name] = [base.__name__ for base in value.__mro__]
        else:
            parameters = inspect.signature(value).parameters.values()
            found[name] = [
                f"{at} {each.replace(annotation=each.empty)} {each.kind}" for at, each in enumerate(parameters)
            ]
    for command in ("status", "run", "plan", "merge"):
        found[f"{command} flags"] = sorted(set(re.findall(r"--[\w-]+", printed_by(command, "--help"))))
    status = json.loads(printed_by("status", "--json"))
    plan = json.loads(printed_by("plan", f"{folder}/base", "--gpus", "2", "--json"))
    found["status keys"] = sorted({*status, *status["versions"], *status["patches"][0]})
    found["plan keys"] = sorted({*plan, *plan["stock"], *plan["patched"]})
    step = json.loads(printed_by("plan", f"{folder}/base", "--gpus", "2", "--seq-len", "8", "--json"))
    found["plan keys for a step"] = sorted({*step, *step["patched"], *step["step"], *step["step"]["parts_gib"]})
    return found


def load():
    return jobs.load("base", dtype="float32", storage="uint8", double=True)


def train(folder, run, output, resume=None):
    os.chdir(folder)  # Checkpoints record the paths that they were given.
    engine, _, variant = run.partition("_")
    config = {"state_dict_type": "SHARDED_STATE_DICT"} if variant == "sharded" else {}
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "bf16": False}
    args = trainers.arguments(engine, output, fsdp_config=config, **options)
    if variant == "experts":
        base = tf.AutoModelForCausalLM.from_pretrained("mixture", dtype=torch.float32)
        lora = {"r": 1, "target_modules": ["q_proj"], "target_parameters": experts.STACKS}
    else:
        base, lora = load(), {}
    trainer = trainers.trainer(jobs.add_lora(base, "float32", task_type="CAUSAL_LM", **lora), args)
    trainer.train(resume_from_checkpoint=resume)
    trainers.assert_engine(trainer, engine)
    torch.distributed.barrier()
    return trainers.losses(trainer)


def pickle_before_the_engine(folder):
    os.chdir(folder)
    fsdp.configure(2)
    torch.save(load(), "model.pt" if torch.distributed.get_rank() == 0 else io.BytesIO())


def write_mixture(folder):
    """The first layer of the tests' Mixtral, in GPTQ."""
    path = Path(formats.published("gptq", "mixtral"))
    tensors = load_file(path / "model.safetensors")
    folder.mkdir()
    kept = {key: value for key, value in tensors.items() if not re.search(r"layers\.[1-9]", key)}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((path / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 1}))


def record(folder):
    torch.manual_seed(0)
    # Rows are whole blocks of 64. With AVX-512, earlier releases decode others wrongly.
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = tf.LlamaConfig(vocab_size=101, num_hidden_layers=1, initializer_range=0.1, **sizes)
    tf.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / "base")
    results = {"surface": surface(folder), "losses": {}}
    write_mixture(folder / "mixture")
    for run in RUNS:
        with fresh_cpu_ranks() as group:
            results["losses"][run] = group.run(train, folder, run, run)[0]
    with fresh_cpu_ranks() as group:
        group.run(pickle_before_the_engine, folder)
    unused = ("*/checkpoint-4/**/*", "**/README.md", "**/training_args.bin", "**/*.py", "**/rng_state*")
    for path in {path for pattern in unused for path in folder.glob(pattern) if path.is_file()}:
        path.unlink()
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    from tests.released.jobs import record

    record(Path(__file__).resolve().parent / sys.argv[1])
