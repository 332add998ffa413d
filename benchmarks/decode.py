"""Each decoder's share of the GPU's copy bandwidth, on the matrices of a 7B layer. It takes a run's two folders.

gptqmodel's kernels are measured too if it can be imported.
"""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import formats, meters
from quantshard.formats.bnb_4bit_decoder import Decoder4Bit

SHAPES = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]
LAYERS = 4
"""Enough that nothing is read from the cache, or written only to it."""

Job = tuple[Callable[[], torch.Tensor], int]
"""A call, and the bytes that it reads."""


def bytes_per_second(jobs: list[Job]) -> float:
    """Read and written. In a CUDA graph, so that the host's time does not count."""
    for call, _ in jobs:
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [call() for call, _ in jobs]
    seconds = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000)
    return (sum(size for _, size in jobs) + sum(result.nbytes for result in results)) / sorted(seconds)[4]


def copy_bandwidth() -> float:
    """A graph may give a plain copy to the slower copy engines, so a kernel's copy is tried too."""
    source = torch.randn(2**29, dtype=torch.bfloat16, device="cuda")
    return max(bytes_per_second([(copy, source.nbytes)] * 2) for copy in (source.clone, source.neg))


def layers(name: str) -> Iterator[tuple[tuple[int, int], dict[str, torch.Tensor]]]:
    return ((shape, formats.random_layer(name, *shape, "cuda")) for shape in SHAPES * LAYERS)


def ours(name: str, fused: bool = True) -> Iterator[Job]:
    for shape, tensors in layers(name):
        packing = formats.packing(name, *shape, tensors)
        decode = packing.coding.kernel if fused else packing.coding.in_torch
        yield functools.partial(decode, packing.join(tensors), torch.bfloat16), packing.nbytes


def nf4(is_ours: bool, double: bool = False) -> Iterator[Job]:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for shape in SHAPES * LAYERS:
        matrix = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        codes, state = quantize_4bit(matrix, quant_type="nf4", compress_statistics=double)
        decoder = Decoder4Bit(state, shape, codes.nbytes, None)
        ours = functools.partial(decoder.dequantize, codes.view(-1), matrix.dtype)
        yield ours if is_ours else functools.partial(dequantize_4bit, codes, state), codes.nbytes + state.absmax.nbytes


def gptqmodel(name: str) -> Iterator[Job]:
    from gptqmodel.nn_modules.triton_utils.dequant import dequant
    from gptqmodel.quantization.awq.modules.triton.gemm import awq_dequantize_triton

    for _, tensors in layers(name):
        parts, size = (
            [tensors[key] for key in ("qweight", "scales", "qzeros")],
            sum(t.nbytes for t in tensors.values()),
        )
        if name == "awq":
            yield functools.partial(awq_dequantize_triton, *parts), size
        else:
            yield functools.partial(dequant, torch.float16, *parts, tensors["g_idx"], 4, 32, 15), size


def main(reports: Path) -> None:
    meters.wait_for_turn(reports)
    copy = copy_bandwidth()
    decoders = {name: ours(name) for name in formats.CONFIGS} | {"awq, in plain torch": ours("awq", fused=False)}
    decoders |= {"nf4": nf4(True), "nf4-double": nf4(True, double=True), "nf4, by bitsandbytes": nf4(False)}
    decoders |= {f"{name}, by gptqmodel": gptqmodel(name) for name in ("awq", "gptq", "gptq-act-order")}
    figures = {"copy": round(copy / 1e12, 2)}
    for name, jobs in decoders.items():
        try:
            figures[name] = round(bytes_per_second(list(jobs)) / copy, 3)
        except ImportError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    (reports / "0.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[2]))
