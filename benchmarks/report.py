"""Turns benchmark figures into tables and a chart: python -m benchmarks.report RESULTS.json FOLDER"""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import setups
from tools.patch_table import fill, markdown_table

Results = dict[str, dict[str, Any]]

_TITLES = {
    "load_s": "Load, s",
    "prepare_s": "Engine set-up, s",
    "read": "Read, GiB",
    "host": "Host growth, GiB",
    "load_peak": "Load peak, GiB",
    "load_held": "Held after load, GiB",
    "ready_peak": "Peak until ready, GiB",
    "ready_reserved": "Reserved, GiB",
    "engine_held": "Held, GiB",
    "step_peak": "Step peak, GiB",
    "step_s": "Step, s",
    "step_ratio": "Relative to unsharded",
    "first_loss": "First loss",
}
_MIXTURES = (
    "deepseek-v4-pro",
    "deepseek-v4-flash",
    "deepseek-v3",
    "kimi-k2",
    "gpt-oss-120b",
    "qwen3-235b",
    "mixtral-8x7b",
)
_READY = ["load_s", "prepare_s", "host", "ready_peak", "ready_reserved", "engine_held"]
TABLES = {
    "load": (("unsharded", "floor", "zero3/"), [*_READY[:2], "read", "load_peak", *_READY[2:], "first_loss"]),
    "simulated": (("step-7b/",), ["step_s", "step_ratio", "step_peak"]),
    "step": (("step-4-ranks/", "zero3-recompute/"), ["load_s", "prepare_s", "step_s", "step_peak", "first_loss"]),
    "fsdp": (("fsdp",), [*_READY, "first_loss"]),
    "alone": (("alone/",), ["load_s", "read", "load_peak"]),
    "ranks": (("ranks-",), ["read", *_READY]),
    "other": (("0.7b", "cold", "transformers-", "405b"), ["load_s", "read", "host", "load_peak", "load_held"]),
}


def _table(rows: list[list[str]]) -> str:
    """A Markdown table with `rows[0]` as its header, or an empty string if nothing was measured."""
    return markdown_table(rows) if rows[1:] else ""


def _with_totals(figures: dict[str, Any]) -> dict[str, Any]:
    if "engine_peak" not in figures:
        return figures
    kinds = ("peak", "reserved")
    return figures | {f"ready_{kind}": max(figures[f"load_{kind}"], figures[f"engine_{kind}"]) for kind in kinds}


def _with_ratio(results: Results, run: str) -> dict[str, Any]:
    figures, unsharded = results[run], results.get(f"{run.split('/')[0]}/unsharded", {})
    if "step_s" in figures and "step_s" in unsharded:
        return figures | {"step_ratio": figures["step_s"] / unsharded["step_s"]}
    return figures


def table(results: Results, name: str) -> str:
    prefixes, columns = TABLES[name]
    names = sorted(results, key=lambda run: (not run.endswith("/unsharded"), run))
    runs = {run: _with_totals(_with_ratio(results, run)) for each in prefixes for run in names if run.startswith(each)}
    columns = [column for column in columns if any(column in figures for figures in runs.values())]
    rows = [["Run", *(_TITLES[column] for column in columns)]]
    for run, figures in runs.items():
        cells = [f"{figures[c]:.{4 if c == 'first_loss' else 2}f}" if c in figures else "" for c in columns]
        rows.append([f"`{run}`", *([f"fails: {figures['error']}", *cells[1:]] if "error" in figures else cells)])
    return _table(rows)


def race_table(results: Results) -> str:
    """Each 70B step in tokens a second on one GPU, and as a multiple of the floor's time."""
    stock, lengths = results.get("race/stock", {}), (2048, 4096)
    floor = {f"{tokens}/step_s": stock.get(f"{tokens}/floor_s") for tokens in lengths}
    names = ("stock", "unsloth", "zero3", "fsdp2", "zero3-liger", "fsdp2-liger")
    runs = {"floor": floor} | {name: results.get(f"race/{name}", {}) for name in names}
    rows = [["Run", *(f"{title}, {tokens:,} tokens" for tokens in lengths for title in ("Step", "Peak"))]]
    for name, figures in runs.items() if all(floor.values()) else ():
        cells = []
        for tokens in lengths:
            seconds, peak = (figures.get(f"{tokens}/{key}") for key in ("step_s", "step_peak"))
            ratio = seconds and seconds / stock[f"{tokens}/floor_s"]
            cells += [f"{seconds:.2f} s, {tokens / seconds:,.0f} tokens/s, {ratio:.2f}" if seconds else "not run"]
            cells += [f"{peak:.1f} GiB" if peak else ""]
        rows.append([f"`{name}`", *cells])
    return _table(rows)


def race_link_table(results: Results) -> str:
    rows = [["Run", "Step, s", "The bytes alone, s", "Ratio"]]
    for engine in ("zero3", "fsdp2"):
        if "2048/20/step_s" in (figures := results.get(f"race/{engine}", {})):
            step, floor = figures["2048/20/step_s"], figures["2048/20/bytes_s"]
            rows.append([f"`{engine}`", f"{step:.2f}", f"{floor:.2f}", f"{step / floor:.2f}"])
    return _table(rows)


def formats_table(results: Results) -> str:
    """Load and step figures for each format. Each time is also given relative to NF4's."""

    def timed(suite: str, name: str, key: str) -> str:
        own, nf4 = (results.get(f"formats-{suite}/{each}", {}).get(key) for each in (name, "nf4"))
        return f"{own:.2f} ({own / nf4:.2f})" if own and nf4 else ""

    rows = [["Format", "Load, s", "Read, GiB", "Held, GiB", "Load peak, GiB", "ZeRO-3 step, s", "FSDP2 step, s"]]
    for run in sorted(results, key=lambda run: (not run.endswith("/nf4"), run)):
        suite, _, name = run.partition("/")
        if suite == "formats-load" and "error" not in results[run]:
            sizes = [f"{results[run][key]:.2f}" for key in ("read", "load_held", "load_peak")]
            steps = [timed(engine, name, "step_s") for engine in ("zero3", "fsdp2")]
            rows.append([f"`{name}`", timed("load", name, "load_s"), *sizes, *steps])
    return _table(rows)


def decoders_table(results: Results) -> str:
    rates = {name: value for name, value in results.get("decoders", {}).items() if isinstance(value, float)}
    copy = rates.pop("copy", 0)
    rows = [[name, f"{rate:.0%}"] for name, rate in sorted(rates.items())]
    return _table([["Decoder", f"Throughput, relative to a copy ({copy} TB/s)"], *rows])


def expert_lora_table(results: Results) -> str:
    columns = {"load_s": 1, "step_peak": 1, "step_reserved": 1, "step_s": 1}
    rows = [["Run", "Load, s", "Step peak, GiB", "Reserved, GiB", "Step, s"]]
    for run, figures in _mixtures(results, "expert-lora/"):
        rows.append([run, *_cells(figures, columns)])
    return _table(rows)


def _mixtures(results: Results, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the figures of each mixture of experts under each engine."""
    runs = (f"{model}/{engine}" for model in _MIXTURES for engine in ("zero3", "fsdp2"))
    return ((f"`{run}`", results[prefix + run]) for run in runs if prefix + run in results)


def _cells(figures: dict[str, Any], digits_by_key: dict[str, int]) -> list[str]:
    cells = [f"{figures[key]:,.{digits}f}" if key in figures else "" for key, digits in digits_by_key.items()]
    return [f"fails: {figures['error']}", *cells[1:]] if "error" in figures else cells


def largest_table(results: Results) -> str:
    """What a rank holds and receives in a step of 2,048 tokens, neither of which depends on the link."""
    columns = {"load_held": 1, "gathering/2048/400/received": 0, "sending/2048/400/received": 0}
    rows = [["Run", "Held after load, GiB", "Received when gathering, GiB", "Received when sending, GiB"]]
    return _table([*rows, *([run, *_cells(figures, columns)] for run, figures in _mixtures(results))])


def _step_and_peak(figures: dict[str, Any], case: str) -> str:
    return f"{figures[f'{case}/step_s']:.2f} s, {figures.get(f'{case}/step_peak', 0):.1f} GiB"


def dispatch_table(results: Results) -> str:
    """Sending tokens against gathering experts, for each length of a batch and each link."""
    rows = [["Run", "Tokens", "Link, GB/s", "Gathering", "Sending", "Sending / gathering", "Default"]]
    for run, figures in _mixtures(results):
        cases = {tuple(key.split("/")[1:3]) for key in figures if key.startswith("sending/")}
        for tokens, link in sorted(cases, key=lambda case: [float(each) for each in case]):
            ways = [f"{way}/{tokens}/{link}" for way in ("gathering", "sending")]
            gathered, sent = (figures.get(f"{each}/step_s") for each in ways)
            default = "sends" if figures[f"{tokens}/sends_by_default"] else "gathers"
            steps = [_step_and_peak(figures, each) if f"{each}/step_s" in figures else "not run" for each in ways]
            ratio = f"{sent / gathered:.3f}" if gathered and sent else ""
            rows.append([run, f"{int(tokens):,}", link, *steps, ratio, default])
    return _table(rows)


def dispatch_variants_table(results: Results) -> str:
    """Sending tokens to a rank that gets four times its part, and without a `grouped_mm` kernel."""
    rows = [["Run", "Link, GB/s", "Four times its part", "Without the kernel"]]
    for run, figures in _mixtures(results):
        for case in (key.removesuffix("/skewed/step_s") for key in figures if key.endswith("/skewed/step_s")):
            steps = [_step_and_peak(figures, case + variant) for variant in ("/skewed", "/looped")]
            rows.append([run, case.split("/")[2], *steps])
    return _table(rows)


def experts_load_table(results: Results) -> str:
    rows = [["Engine", "Floor, s", "Load, s", "First load, s", "Floor by tensor, s"]]
    for engine in ("zero3", "fsdp2"):
        if "load_s" in (figures := results.get(f"experts-load/{engine}", {})):
            floor = figures["floor_s"]
            loads = [f"{figures[key]:.2f} ({figures[key] / floor:.2f})" for key in ("load_s", "first_load_s")]
            rows.append([f"`{engine}`", f"{floor:.2f}", *loads, f"{figures['floor_by_tensor_s']:.2f}"])
    return _table(rows)


def experts_step_table(results: Results) -> str:
    rows, figures = [["LoRA on", "16-bit experts, s", "NF4 experts, s", "Ratio"]], results.get("experts-step", {})
    for targets in ("attention", "all-linear") if "attention/stock_s" in figures else ():
        stock, ours = (figures[f"{targets}/{name}_s"] for name in ("stock", "quantized"))
        rows.append([targets, f"{stock:.2f}", f"{ours:.2f}", f"{ours / stock:.2f}"])
    return _table(rows)


def plan_table(chosen: dict[str, setups.Setup], results: Results) -> str:
    rows = [["Model", "Options", "Planned, GiB", "Measured, GiB", "Error"]]
    for name, setup in chosen.items():
        if "planned" in (figures := results.get(f"plan/{name}", {})):
            planned, measured = figures["planned"], figures["step_peak"]
            options = f"`{setup.options}`" + ", in Trainer" * setup.in_trainer + ", in TRL" * setup.in_trl
            rows.append([setup.shape, options, f"{planned:.2f}", f"{measured:.2f}", f"{planned / measured - 1:+.1%}"])
    return _table(rows)


def long_context_table(results: Results) -> str:
    rows = [["Model", "Options", "Step, s", "Peak, GiB", "Reserved, GiB", "Host: planned, GiB", "Pinned", "Resident"]]
    for name, setup in setups.LONG_HELD_OUT.items():
        if "pinned" in (figures := results.get(f"plan/{name}", {})):
            keys = "step_s", "step_peak", "step_reserved", "planned_host", "pinned", "resident"
            rows.append([setup.shape, f"`{setup.options}`", *(f"{figures[key]:.1f}" for key in keys)])
    return _table(rows)


def merge_table(results: Results) -> str:
    rows = [["Machine", "Base", "Options", "Written, GiB", "Memory, GiB", "Copy, s", "Merge, s", "Relative speed"]]
    for run in sorted((run for run in results if run.startswith("merge/")), key=lambda run: run[-3:] + run):
        figures, (_, base, onto, output, machine) = results[run], run.split("/")
        options = [f"`--onto {onto}`"] * (onto != "original") + [f"`--format {output}`"] * (output != "16bit")
        cells = [
            f"{figures[key]:.{digits}f}"
            for key, digits in {"written": 2, "host": 2, "copy_s": 1, "merge_s": 1}.items()
        ]
        where = "GPU" if machine == "gpu" else f"{figures['cores']} cores"
        rows.append([where, f"`{base}`", " ".join(options), *cells, f"{figures['copy_s'] / figures['merge_s']:.2f}"])
    return _table(rows)


def merge_quality_table(results: Results) -> str:
    ways = {"peft": "peft", "16bit": "`16bit`", "same-plain": "Requantized", "same": "`same`"}
    ways |= {"fp8-plain": "Plain FP8", "fp8": "`fp8`"}
    rows = [["Base", "Steps", "Loss before, after", *ways.values()]]
    runs = {tuple(run.split("/")[1:]): each for run, each in results.items() if run.startswith("merge-quality/")}
    for (base, steps), figures in sorted(runs.items(), key=lambda item: (item[0][0], int(item[0][1]))):
        cells = [f"{each['share']:.0%} ({each['kl']:.4f})" if (each := figures.get(way)) else "" for way in ways]
        rows.append([base, steps, f"{figures['untrained']:.2f}, {figures['trained']:.2f}", *cells])
    return _table(rows)


_OTHER_TABLES: dict[str, Callable[[Results], str]] = {
    "plan": functools.partial(plan_table, setups.HELD_OUT),
    "plan-used": functools.partial(plan_table, setups.USED | setups.LONG_USED),
    "plan-long": functools.partial(plan_table, setups.LONG_HELD_OUT),
    "long-context": long_context_table,
    "race": race_table,
    "race-link": race_link_table,
    "merge": merge_table,
    "merge-quality": merge_quality_table,
    "formats": formats_table,
    "decoders": decoders_table,
    "largest": largest_table,
    "dispatch": dispatch_table,
    "dispatch-variants": dispatch_variants_table,
    "expert-lora": expert_lora_table,
    "experts-load": experts_load_table,
    "experts-step": experts_step_table,
}


def draw(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    runs = {
        ranks: run
        for ranks, run in {1: "ranks-1", 2: "ranks-2", 4: "zero3", 8: "ranks-8"}.items()
        if all("engine_peak" in results.get(f"{run}/{way}", {}) for way in ("stock", "patched"))
    }
    if 1 not in runs:
        return
    figure, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    for way, colour in (("stock", "#c44e52"), ("patched", "#2a6fb0")):
        peaks = [_with_totals(results[f"{run}/{way}"])["ready_peak"] for run in runs.values()]
        axes.plot(list(runs), peaks, "o-", color=colour, label=way)
    whole = results["ranks-1/stock"]["load_held"]
    axes.plot(list(runs), [whole / ranks for ranks in runs], "--", color="gray", label="ideal (1/N)")
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(runs), map(str, runs))
    axes.set(xlabel="Ranks", ylabel="Peak GPU memory per rank, GiB", ylim=0)
    axes.set_title("Llama-2-7B's shape in NF4 under ZeRO-3, until the engine is ready", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def render(results: Results, page: str) -> str:
    for name in TABLES:
        page = fill(page, name, table(results, name))
    for name, make in _OTHER_TABLES.items():
        page = fill(page, name, make(results))
    return page


def main(source: Path, folder: Path) -> None:
    results, page = json.loads(source.read_text()), folder / "benchmarks.md"
    blank = "".join(f"<!-- {name} -->\n<!-- end -->\n\n" for name in (*TABLES, *_OTHER_TABLES))
    page.write_text(render(results, page.read_text() if page.exists() else blank))
    draw(results, folder / "memory.png")
    print(f"wrote {page}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
