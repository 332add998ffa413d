"""The jobs behind the files in `a9bdec3/`, which that release wrote on CPU ranks.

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

import quantshard
from quantshard.cli import main
from tests.support import fsdp, jobs, trainers
from tests.support.ranks import fresh_cpu_ranks

ENGINES = ["zero3", "fsdp1", "fsdp2"]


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
    for command in ("status", "run", "plan"):
        found[f"{command} flags"] = sorted(set(re.findall(r"--[\w-]+", printed_by(command, "--help"))))
    status = json.loads(printed_by("status", "--json"))
    plan = json.loads(printed_by("plan", f"{folder}/base", "--gpus", "2", "--json"))
    found["status keys"] = sorted({*status, *status["versions"], *status["patches"][0]})
    found["plan keys"] = sorted({*plan, *plan["stock"], *plan["patched"]})
    return found


def load():
    return jobs.load("base", dtype="float32", storage="uint8", double=True)


def train(folder, engine, output, resume=None):
    os.chdir(folder)  # Checkpoints record the paths that they were given.
    args = trainers.arguments(engine, output, max_steps=4, save_strategy="steps", save_steps=2, bf16=False)
    trainer = trainers.trainer(jobs.add_lora(load(), "float32", task_type="CAUSAL_LM"), args)
    trainer.train(resume_from_checkpoint=resume)
    trainers.assert_engine(trainer, engine)
    torch.distributed.barrier()
    return trainers.losses(trainer)


def pickle_before_the_engine(folder):
    os.chdir(folder)
    fsdp.configure(2)
    torch.save(load(), "model.pt" if torch.distributed.get_rank() == 0 else io.BytesIO())


def record(folder):
    torch.manual_seed(0)
    # Rows are whole blocks of 64. bitsandbytes' AVX-512 kernel decodes others wrongly, so losses would vary by CPU.
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = tf.LlamaConfig(vocab_size=101, num_hidden_layers=1, initializer_range=0.1, **sizes)
    tf.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / "base")
    results = {"surface": surface(folder), "losses": {}}
    for engine in ENGINES:
        with fresh_cpu_ranks() as group:
            results["losses"][engine] = group.run(train, folder, engine, engine)[0]
    with fresh_cpu_ranks() as group:
        group.run(pickle_before_the_engine, folder)
    unused = ("*/checkpoint-4/**/*", "**/README.md", "**/training_args.bin", "**/*.py", "**/rng_state*")
    for path in {path for pattern in unused for path in folder.glob(pattern) if path.is_file()}:
        path.unlink()
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    from tests.released.jobs import record

    record(Path(__file__).resolve().parent / sys.argv[1])
