"""The commands that `quantshard plan` prints, run by a shell."""

import ast
import contextlib
import json
import re
import shlex

import pytest
import torch

from quantshard.cli import main
from tests.support import jobs

pytest.importorskip("trl.cli")
pytestmark = pytest.mark.trainer

TEXT = [3 + 7 * at % 97 for at in range(48)]
ROWS, LENGTH = 16, 32
DATA = "it's $(my) data"


def train(job, capsys, engine, *options):
    """Plans a job, runs its command for two steps, and checks what every such job must have."""
    (job.folder / DATA).mkdir()
    (job.folder / DATA / "train.jsonl").write_text((json.dumps({"input_ids": TEXT}) + "\n") * ROWS)
    with contextlib.chdir(job.folder):
        line = f"plan model --gpus 2 --engine {engine} --seq-len {LENGTH} --lora-rank 1 --lora-targets q_proj,v_proj"
        main([*line.split(), *options, "--write-config", "my config.json", "--dataset", DATA])
    command = capsys.readouterr().out.split("To train:\n")[1].strip()
    command += " --master_port $PORT --max_steps 2 --learning_rate 0.01 --logging_steps 1 --optim adamw_torch"
    output = job.train(f"sh -c {shlex.quote(f'{command} --use_cpu {job.on_cpu}')}", engine)

    adapter = json.loads((job.folder / "out/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_dropout"], sorted(adapter["target_modules"])) == (1, 0, ["q_proj", "v_proj"])
    first = ast.literal_eval(re.search(r"\{'loss'.*?\}", output)[0])
    ids = torch.tensor([TEXT[:LENGTH]], device=jobs.DEVICE)
    unsharded = jobs.load(job.folder / "model", device_map={"": jobs.DEVICE})(input_ids=ids, labels=ids).loss
    assert float(first["loss"]) == pytest.approx(unsharded.item(), abs=0.01)
    return round(float(first["epoch"]) * ROWS)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_the_default_job(job, capsys, engine):
    assert train(job, capsys, engine) == 2


def test_the_long_context_recipe(job, capsys):
    texts_in_a_step = train(job, capsys, "zero3", "--sequence-parallel", "2")
    assert texts_in_a_step == 1


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_sequence_parallelism_with_offloading(job, capsys, engine):
    texts_in_a_step = train(job, capsys, engine, "--sequence-parallel", "2", "--activation-offloading")
    assert texts_in_a_step == 1
