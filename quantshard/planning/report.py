"""A plan as data, and as text."""

import dataclasses
import textwrap
from typing import Any

from quantshard.planning import advice, estimate
from quantshard.planning.estimate import GIB
from quantshard.planning.job import Job
from quantshard.planning.planner import Planner, Setup

_STEP_ROW = "step_peak_gib"
_ROWS = {
    "gpu_peak_gib": "GPU per rank, peak while loading",
    "gpu_held_gib": "GPU per rank, holding the weights",
    _STEP_ROW: "GPU per rank, peak of a step",
    "host_per_node_gib": "Host per node, added by the load",
    "fits": "Fits",
    "fewest_gpus": "Fewest GPUs that fit",
}
_NOT_COUNTED = (
    "Activations are not counted, nor are adapters, gradients, optimizer state, the layers gathered during a step "
    "or the CUDA context. Leave room for them."
)


_PARTS = {
    "share": "Share of the weights",
    "gathered_layers": "Gathered layers",
    "engine_buffers": "Engine buffers",
    "adapter_and_optimizer": "Adapter and optimizer",
    "activations": "Activations",
    "logits": "Logits",
    "cuda_context": "CUDA context",
}
_TIGHT, _TIGHT_IF_EXPANDABLE = 0.9, 0.97


def _gib(size: float) -> float:
    return round(size / GIB, 2)


def build(planner: Planner, setup: Setup) -> dict[str, Any]:
    model, cluster = planner.footprint(setup), setup.cluster
    plan: dict[str, Any] = {"model": planner.name, "parameters": model.parameters}
    plan |= dataclasses.asdict(model.quantization) | dataclasses.asdict(cluster)
    notes = [] if setup.job else [_NOT_COUNTED]
    if model.format_name:
        plan["format"] = model.format_name
        notes.append("The stock column is the packed model, whole. Stock may also decode it to 16 bits, or fail.")
    for way in ("stock", "patched"):
        load = planner.load(setup, way)
        if isinstance(load, str):
            plan[way] = dict.fromkeys(key for key in _ROWS if setup.job or key != _STEP_ROW) | {"fits": False}
            notes.append(f"Stock fails: {load}.")
            continue
        plan[way] = {
            "gpu_peak_gib": _gib(load.peak),
            "gpu_held_gib": _gib(load.held),
            **({_STEP_ROW: _gib(planner.step(setup, way)[1].total)} if setup.job else {}),
            "host_per_node_gib": _gib(estimate.HOST_PER_RANK * min(cluster.gpus, cluster.gpus_per_node)),
            "fits": planner.fits(setup, way),
            "fewest_gpus": planner.fewest_gpus(setup, way),
        }
    if model.experts and not (model.quantization.quantize_experts or model.format_name or model.is_prequantized):
        way_out = "--quantize-experts" if model.quantization.bits == 4 else "--bits 4 --quantize-experts"
        notes.append(f"{model.experts / GIB:.1f} GiB of fused experts stay unquantized; see {way_out}.")
    if setup.job:
        plan |= _of_step(planner, setup)
        notes += _notes_on_step(plan, setup.job)
    return plan | {"notes": notes}


def _of_step(planner: Planner, setup: Setup) -> dict[str, Any]:
    assert setup.job
    job, (when, parts) = dataclasses.asdict(setup.job), planner.step(setup)
    if setup.cluster.engine != "zero3":
        del job["zero3"]
    sizes = {name: _gib(size) for name, size in dataclasses.asdict(parts).items()}
    changes = [
        {"text": each.text, "arguments": each.arguments, "deepspeed": each.deepspeed}
        | {_STEP_ROW: _gib(planner.step(new)[1].total)}
        for each, new in ([] if planner.fits(setup) else advice.changes_that_fit(planner, setup))
    ]
    return {"step": {**job, "peak_at": when, "parts_gib": sizes}, "changes_that_fit": changes}


def _notes_on_step(plan: dict[str, Any], job: Job) -> list[str]:
    notes = ["The step is one of AdamW on texts without padding, with the model's own attention and loss."]
    if plan["engine"] != "zero3":
        notes.append("FSDP must have cpu_ram_efficient_loading on, or the load is not sharded.")
    limit = plan["gpu_memory"]
    if any(_TIGHT * limit < each[_STEP_ROW] <= limit for each in (plan["patched"], *plan["changes_that_fit"])):
        notes.append(
            f"A peak above {_TIGHT * limit:.1f} GiB may still fail, since the allocator needs room. With "
            f"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, stay under {_TIGHT_IF_EXPANDABLE * limit:.1f} GiB."
        )
    if job.zero3.offload_param or job.zero3.offload_optimizer:
        notes.append("What is offloaded is left out of the step. The other rows describe a load without offloading.")
    return notes


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else f"{value:.2f} GiB" if isinstance(value, float) else str(value)


def _render_step(plan: dict[str, Any]) -> list[str]:
    step, changes = plan["step"], plan["changes_that_fit"]
    lines = [f"A step of {step['batch_size']} x {step['seq_len']:,} tokens peaks in {step['peak_at']}:"]
    lines += [f"  {_PARTS[name]:<46}{_cell(size):>12}" for name, size in step["parts_gib"].items()]
    if changes:
        lines += ["", "It would fit with any one of these lines:"]
        for change in changes:
            *first, last = textwrap.wrap(
                change["text"],
                48,
                initial_indent="  ",
                subsequent_indent="    ",
                break_on_hyphens=False,
                break_long_words=False,
            )
            lines += [*first, f"{last:<48}{_cell(change[_STEP_ROW]):>12}"]
    elif not plan["patched"]["fits"]:
        lines += ["", "No change that was tried makes it fit. It needs larger GPUs."]
    return [*lines, ""]


def render(plan: dict[str, Any]) -> str:
    kind = f"{plan['bits']}-bit {plan.get('format', '')}".strip()
    lines = [
        f"{plan['model']}: {plan['parameters'] / 1e9:.3g}B parameters, {kind}, {plan['engine']} on "
        f"{plan['gpus']} GPUs of {plan['gpu_memory']:g} GiB",
        "",
        f"{'':<36}{'stock':>12}{'patched':>12}",
        *(
            f"{label:<36}{_cell(plan['stock'][key]):>12}{_cell(plan['patched'][key]):>12}"
            for key, label in _ROWS.items()
            if key in plan["patched"]
        ),
        "",
        *(_render_step(plan) if "step" in plan else ()),
    ]
    return "\n".join([*lines, *(textwrap.fill(note, 80) for note in plan["notes"])])
