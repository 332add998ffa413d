import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import commands, formats, jobs, memory, trainers, zero3
from tests.support.checkpoints import checkpoint


class Job:
    """A folder with a tiny model, a data set and a ZeRO-3 config."""

    def __init__(self, folder):
        self.folder = folder
        trainers.with_tokenizer(checkpoint("deeper"), folder / "model")
        turns = [{"role": "user", "content": "5 6 7"}, {"role": "assistant", "content": "8 9 10 11"}]
        (folder / "data").mkdir()
        for split in ("train", "test"):
            (folder / f"data/{split}.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 16)
        config = {
            **zero3.config(accumulation="auto"),
            "gradient_clipping": "auto",
            "train_micro_batch_size_per_gpu": "auto",
        }
        (folder / "zero3.json").write_text(json.dumps(config))
        self.on_cpu = not torch.cuda.is_available()

    def published(self, name, kind="deeper"):
        """Puts a quantized checkpoint into the folder `name`, and returns its size."""
        trainers.with_tokenizer(path := formats.published(name, kind), self.folder / name)
        return formats.stored_bytes(path)

    def adapter_keys(self):
        return list(load_file(max(Path(self.folder, "out").rglob("adapter_model.safetensors"))))

    def train(self, line, engine="zero3", size=None, **variables):
        """Runs the command, and checks that each rank held its half from the load to the last step."""
        size = size or memory.model_bytes(jobs.load(self.folder / "model", device_map={"": jobs.DEVICE}))
        variables["HF_DATASETS_CACHE"] = str(self.folder / "cache")
        output, reports = commands.probed(line, self.folder, **variables)
        assert "this rank holds" in output
        assert "not sharded" not in output
        for report in reports:
            assert report["engines"] == [engine]
            assert len(report["steps"]) >= 2
            assert 0.4 < report["loaded"][0] / size < 0.56
            assert max(report["passes"] + report["steps"]) / size < 0.75, report  # With the adapter and Adam.
        adapter = load_file(max(Path(self.folder, "out").rglob("adapter_model.safetensors")))
        assert all(tensor.numel() and tensor.isfinite().all() for tensor in adapter.values())
        assert any(tensor.any() for name, tensor in adapter.items() if "lora_B" in name)
        return output


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
