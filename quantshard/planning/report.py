"""A plan as data, and as text."""

import dataclasses
import textwrap
from typing import Any

from quantshard.planning import PlanError, estimate
from quantshard.planning.estimate import GIB, Cluster
from quantshard.planning.footprint import Footprint

_ROWS = {
    "gpu_peak_gib": "GPU per rank, peak while loading",
    "gpu_held_gib": "GPU per rank, holding the weights",
    "host_per_node_gib": "Host per node, added by the load",
    "fits": "Fits",
    "fewest_gpus": "Fewest GPUs that fit",
}
_NOT_COUNTED = (
    "Activations are not counted, nor are adapters, gradients, optimizer state, the layers gathered during a step "
    "or the CUDA context. Leave room for them."
)


def build(name: str, model: Footprint, cluster: Cluster) -> dict[str, Any]:
    if cluster.engine != "zero3" and model.quantization.bits == 8 and not model.format_name:
        raise PlanError("FSDP cannot shard 8-bit weights; use --bits 4 or --engine zero3")
    plan: dict[str, Any] = {"model": name, "parameters": model.parameters}
    plan |= dataclasses.asdict(model.quantization) | dataclasses.asdict(cluster)
    notes = [_NOT_COUNTED]
    if model.format_name:
        plan["format"] = model.format_name
        notes.append("The stock column is the packed model, whole. Stock may also decode it to 16 bits, or fail.")
    for column, function in (("stock", estimate.stock), ("patched", estimate.patched)):
        result = function(model, cluster.engine, cluster.gpus)
        if isinstance(result, str):
            plan[column] = dict.fromkeys(_ROWS) | {"fits": False}
            notes.append(f"Stock fails: {result}.")
            continue
        plan[column] = {
            "gpu_peak_gib": round(result.peak / GIB, 2),
            "gpu_held_gib": round(result.held / GIB, 2),
            "host_per_node_gib": round(estimate.HOST_PER_RANK * min(cluster.gpus, cluster.gpus_per_node) / GIB, 2),
            "fits": result.peak <= cluster.gpu_memory * GIB,
            "fewest_gpus": estimate.fewest_gpus(model, cluster, column == "patched"),
        }
    if model.experts and not (model.quantization.quantize_experts or model.format_name):
        notes.append(f"{model.experts / GIB:.1f} GiB of fused experts stay unquantized; see --quantize-experts.")
    return plan | {"notes": notes}


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else f"{value:.2f} GiB" if isinstance(value, float) else str(value)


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
        ),
        "",
    ]
    return "\n".join([*lines, *(textwrap.fill(note, 80) for note in plan["notes"])])
