"""Builds a plan as the dictionary that --json prints, and renders that as text."""

import dataclasses
import textwrap
from typing import Any

from quantshard.cli.plan import advice, launch
from quantshard.cli.plan.planner import Planner
from quantshard.cli.plan.setup import GIB, USABLE, Job, Setup
from quantshard.cli.plan.step import CUDA_CONTEXT
from quantshard.errors import CommandError

_STEP_ROW = "step_peak_gib"
_ROWS = {
    "gpu_peak_gib": "GPU per rank, peak while loading",
    "gpu_held_gib": "GPU per rank, holding the weights",
    _STEP_ROW: "GPU per rank, peak of a step",
    "host_per_node_gib": "Host per node, added by the job",
    "fits": "Fits",
    "fewest_gpus": "Fewest GPUs that fit",
}
_PARTS = {
    "share": "Share of the weights",
    "gathered_layers": "Gathered layers",
    "engine_buffers": "Engine buffers",
    "adapter_and_optimizer": "Adapter and optimizer",
    "activations": "Activations",
    "logits": "Logits",
    "cuda_context": "CUDA context",
}
_RECEIVED = {
    "weights": "Weights and gradients",
    "tokens": "Tokens, to and from experts",
    "attention": "Attention's tensors, within a group",
}
_USABLE_IF_EXPANDABLE = 0.97


def _gib(size: float) -> float:
    return round(size / GIB, 2)


def build(planner: Planner, setup: Setup, stock: Setup, needs_step: bool) -> dict[str, Any]:
    """The plan's dictionary. `stock` is the set-up for the column without quantshard.

    A step that cannot be planned is an error if `needs_step`. Otherwise the plan covers only the load, and says why.
    """
    model, cluster = planner.footprint(setup), setup.cluster
    plan: dict[str, Any] = {"model": planner.name, "parameters": model.parameters}
    plan |= dataclasses.asdict(model.quantization) | dataclasses.asdict(cluster)
    notes, has_step = [], True
    try:
        planner.step(setup)
    except CommandError as error:
        if needs_step:
            raise
        has_step = False
        notes.append(f"Only the load is counted, and a step needs more. The step is unknown: {error}")
    if model.format_name:
        plan["format"] = model.format_name
        notes.append("The stock column is the packed model, whole. Stock may also decode it to 16 bits, or fail.")
    for way, own in (("stock", stock), ("patched", setup)):
        plan[way] = column = dict.fromkeys(_ROWS)
        if isinstance(load := planner.load(own, way), str):
            column["fits"] = False
            notes.append(f"Stock fails: {load}.")
            continue
        host = planner.host_bytes(own, way, has_step)
        column |= {"gpu_peak_gib": _gib(load.peak), "gpu_held_gib": _gib(load.held), "host_per_node_gib": _gib(host)}
        if has_step:
            column[_STEP_ROW] = _gib(planner.step(own, way)[1].total)
            column |= {"fits": planner.fits(own, way), "fewest_gpus": planner.fewest_gpus(own, way)}
        elif load.peak + CUDA_CONTEXT > setup.room:
            column["fits"] = False
    if model.experts and not (model.quantization.quantize_experts or model.format_name or model.is_prequantized):
        way_out = "--quantize-experts" if model.quantization.bits == 4 else "--bits 4 --quantize-experts"
        notes.append(f"{model.experts / GIB:.1f} GiB of fused experts stay unquantized; see {way_out}.")
    if has_step:
        plan |= _step_entries(planner, setup)
        notes += _notes_on_step(plan, setup.job)
    return plan | {"notes": notes}


def launch_entry(planner: Planner, setup: Setup, request: launch.Request, obstacle: str | None) -> dict[str, Any]:
    """The plan's key "launch". `obstacle` is a reason against the command that the caller knows of."""
    entry: dict[str, Any] = {"config": request.config, "obstacle": obstacle or launch.obstacle(planner, setup)}
    if entry["obstacle"]:
        return entry | dict.fromkeys(["environment", "arguments", "command"])
    variables, groups = launch.environment(setup), launch.words(planner, setup, request)
    arguments = [word for group in groups for word in group]
    return entry | {"environment": variables, "arguments": arguments, "command": launch.text(variables, groups)}


def _full_loss_peak(planner: Planner, setup: Setup) -> float | None:
    """The step's peak in GiB with the model's own loss, or None if that cannot be planned."""
    try:
        return _gib(planner.step(dataclasses.replace(setup, job=dataclasses.replace(setup.job, loss="full")))[1].total)
    except CommandError:
        return None


def _step_entries(planner: Planner, setup: Setup) -> dict[str, Any]:
    """The plan's keys "step" and "changes_that_fit"."""
    job, (when, parts) = dataclasses.asdict(setup.job), planner.step(setup)
    if setup.cluster.engine != "zero3":
        del job["zero3"]
    sizes = {name: _gib(size) for name, size in dataclasses.asdict(parts).items()}
    changes = [
        {"text": each.text, "arguments": each.arguments, "deepspeed": each.deepspeed}
        | {_STEP_ROW: _gib(planner.step(each.apply(setup))[1].total)}
        | {"host_per_node_gib": _gib(planner.host_bytes(each.apply(setup)))}
        for each in ([] if planner.fits(setup) else advice.changes_that_fit(planner, setup))
    ]
    received = {name: _gib(size) for name, size in planner.received_bytes(setup).items()}
    step = {**job, "peak_at": when, "parts_gib": sizes, "received_gib": received}
    step["full_loss_peak_gib"] = _full_loss_peak(planner, setup)
    if way := planner.way_to_experts(setup):
        step["experts"] = {"sends_tokens": way.sends_tokens, "obstacle": way.obstacle}
        step["experts"] |= {f"{name}_gib": _gib(size) for name, size in way.traffic._asdict().items()}
    return {"step": step, "changes_that_fit": changes}


def _notes_on_step(plan: dict[str, Any], job: Job) -> list[str]:
    loss = "TRL's chunked loss" if job.loss == "chunked" else "loss"
    notes = [f"The step is one of AdamW on texts without padding, with the model's own attention and {loss}."]
    if job.loss == "chunked" and (peak := plan["step"]["full_loss_peak_gib"]):
        verdict = " and does not fit" if peak > USABLE * plan["gpu_memory"] else ""
        notes.append(
            f"With the model's own loss (--loss full), as in a plain Trainer, it takes {peak:.2f} GiB{verdict}."
        )
    if job.sequence_parallel > 1:
        texts = job.batch_size * plan["gpus"] // job.sequence_parallel
        notes.append(f"Groups of {job.sequence_parallel} GPUs share their texts, so the job's whole batch is {texts}.")
    if plan["engine"] != "zero3":
        notes.append("FSDP must have cpu_ram_efficient_loading on, or the load is not sharded.")
    memory = plan["gpu_memory"]
    notes.append(f"A job fits if its peak is at most {USABLE * memory:.1f} GiB, since the allocator needs room.")
    if USABLE * memory < plan["patched"][_STEP_ROW] <= _USABLE_IF_EXPANDABLE * memory:
        notes.append(
            f"With PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, up to {_USABLE_IF_EXPANDABLE * memory:.1f} GiB "
            "may do."
        )
    if job.zero3.offload_param or job.zero3.offload_optimizer:
        notes.append("What is offloaded is left out of the step. The stock column's load is one without offloading.")
    return notes


def _cell(value: Any, absent: str = "none") -> str:
    """A value as the table shows it. Floats are GiB."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return absent if value is None else f"{value:.2f} GiB" if isinstance(value, float) else str(value)


def _describe_experts(experts: dict[str, Any]) -> str:
    if experts["sends_tokens"]:
        return f"Experts stay on their ranks. Gathering them would move {_cell(experts['gathering_gib'])}."
    if experts["obstacle"]:
        return f"Experts are gathered, because {experts['obstacle']}."
    return f"Experts are gathered. Sending tokens to them would move {_cell(experts['dispatch_gib'])}."


def _render_step(plan: dict[str, Any]) -> list[str]:
    step, changes = plan["step"], plan["changes_that_fit"]
    lines = [f"A step of {step['batch_size']} x {step['seq_len']:,} tokens peaks in {step['peak_at']}:"]
    lines += [f"  {_PARTS[name]:<46}{_cell(size):>12}" for name, size in step["parts_gib"].items()]
    lines += ["", "In that step each GPU receives:"]
    lines += [
        f"  {_RECEIVED[name]:<46}{_cell(size):>12}"
        for name, size in step["received_gib"].items()
        if size or name == "weights"
    ]
    if experts := step.get("experts"):
        lines += textwrap.wrap(_describe_experts(experts), 80)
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
            if (host := change["host_per_node_gib"]) > plan["patched"]["host_per_node_gib"] + 1:
                lines[-1] += f", host {host:.0f} GiB"
    elif not plan["patched"]["fits"]:
        lines += ["", "No change that was tried makes it fit. It needs larger GPUs."]
    return [*lines, ""]


def _render_launch(plan: dict[str, Any]) -> list[str]:
    if not (entry := plan.get("launch")):
        has_command = "step" in plan and plan["step"]["loss"] == "chunked" and plan["engine"] != "fsdp1"
        return ["Add --write-config FILE for the engine's config and a `trl sft` command."] * has_command
    if entry["obstacle"]:
        text = f"`trl sft` cannot run this job: {entry['obstacle']}. Your own script can use {entry['config']}."
        return ["", textwrap.fill(text, 80, break_on_hyphens=False, break_long_words=False)]
    heading = "To train" if plan["patched"]["fits"] else "The job does not fit. To try it all the same"
    if plan["gpus"] > plan["gpus_per_node"]:
        heading += ", run this on each node, with the first one's address for FIRST_NODE"
    return ["", f"{heading}:", "", entry["command"]]


def render(plan: dict[str, Any]) -> str:
    kind = f"{plan['bits']}-bit {plan.get('format', '')}".strip()
    absent = "none" if "step" in plan else "unknown"
    lines = [
        f"{plan['model']}: {_count(plan['parameters'])} parameters, {kind}, {plan['engine']} on "
        f"{plan['gpus']} GPUs of {plan['gpu_memory']:g} GiB",
        "",
        f"{'':<36}{'stock':>12}{'patched':>12}",
        *(
            f"{label:<36}{_cell(plan['stock'][key], absent):>12}{_cell(plan['patched'][key], absent):>12}"
            for key, label in _ROWS.items()
        ),
        "",
        *(_render_step(plan) if "step" in plan else ()),
    ]
    return "\n".join([*lines, *(textwrap.fill(note, 80) for note in plan["notes"]), *_render_launch(plan)])


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.3g}B" if parameters < 999.5e9 else f"{parameters / 1e12:.3g}T"
