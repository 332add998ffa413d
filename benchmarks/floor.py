"""The floor for a load: each rank reads, uploads and quantizes 1/N of every tensor, and builds no model."""

import functools
import json
import sys
from pathlib import Path

import bitsandbytes.functional as F
import torch
import torch.distributed as dist

from benchmarks import meters
from quantshard import ranges
from quantshard.checkpoint.pipeline import Pipeline
from quantshard.checkpoint.stored_tensor import StoredTensor, index_files

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def index(checkpoint: Path) -> dict[str, StoredTensor]:
    return index_files(map(str, checkpoint.glob("*.safetensors")))


def read_share(tensors: dict[str, StoredTensor], rank: int, world: int) -> list[object]:
    kept, pipeline = list[object](), Pipeline(DEVICE)

    def keep(quantized: bool, values: torch.Tensor) -> None:
        kept.append(
            torch.ops.bitsandbytes.quantize_4bit(values, 64, "nf4", torch.uint8) if quantized else values.clone()
        )

    for key, tensor in tensors.items():
        own = ranges.owned(tensor.numel, ranges.chunk_length(tensor.numel, world), rank)
        for piece in ranges.pieces(own, pipeline.piece_bytes // tensor.dtype.itemsize):
            pipeline.submit(tensor, piece, functools.partial(keep, "proj" in key))
    pipeline.drain()
    pipeline.close()
    return kept


def main(checkpoint: Path, reports: Path) -> None:
    meters.wait_for_turn(reports)
    dist.init_process_group("gloo")
    F.quantize_4bit(torch.ones(64, device=DEVICE, dtype=torch.bfloat16), quant_type="nf4")
    start, kept = meters.now(), read_share(index(checkpoint), dist.get_rank(), dist.get_world_size())
    figures = {"load_s": round(meters.now() - start, 2), **meters.gpu_memory("load")}
    (reports / f"{dist.get_rank()}.json").write_text(json.dumps(figures))
    kept.clear()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
