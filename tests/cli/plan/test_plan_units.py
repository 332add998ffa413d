"""The planner predicts the very modules that ZeRO-3 gathers as units."""

import pytest

from quantshard.cli.plan import engine_memory
from quantshard.cli.plan.planner import Planner
from quantshard.cli.plan.setup import DEFAULTS, Job, Quantization, Zero3Config
from tests.support import jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require

pytest.importorskip("deepspeed")


def units_of_the_engine(path, limit):
    with zero3.configured(stage3_max_live_parameters=limit) as config:
        model = jobs.add_lora(jobs.load(path, storage="uint8", trust_remote_code=True))
        engine = zero3.initialize(model, config)
        names = [name for name, module in model.get_base_model().named_modules() if module._external_params]
        engine.destroy()
        return names


def units_of_the_plan(path, limit):
    config = Zero3Config(stage3_max_live_parameters=limit)
    job = Job(**DEFAULTS | {"lora_rank": 4, "lora_targets": "q_proj,v_proj"}, seq_len=16, zero3=config)
    planner = Planner(str(path), None, True, False)
    adapted = planner.adapted_model(Quantization(4, False, "uint8", "bfloat16", False), job)
    units = engine_memory.zero3_units(adapted, config)
    return [name for name, module in adapted.model.named_modules() if module in units]


@pytest.mark.parametrize(
    "kind, limit, unit",
    [
        pytest.param("remote_experts", 1000, "layers.0", id="a list of experts is never split"),
        pytest.param("llama", 12_000, "model.layers.0.self_attn", id="a layer above the limit is split"),
    ],
)
def test_the_plan_has_the_units_of_the_engine(kind, limit, unit):
    require("transformers>=5")
    path = checkpoint(kind)
    planned = units_of_the_plan(path, limit)
    assert unit in planned
    assert ranks(world=2).run(units_of_the_engine, path, limit) == [planned, planned]
