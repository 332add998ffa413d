"""Stands in for vLLM, which needs its own kernels, and records what TRL's real client and sync code send it.

What it accepts follows the source of vLLM 0.35 and 0.36: the routes under `entrypoints/serve` and `entrypoints/rl`,
`LoRARequest`, and `model_loader/reload`.
"""

import contextlib
import json
import os
import shutil
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.support import jobs


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str
    is_3d_lora_weight: bool = False


class Recorder:
    """Writes the state at each generation into `folder/N`: the `adapter` in use, and the tensors sent since the last.

    Attributes:
        events: Calls other than those that send weights.
    """

    def __init__(self, folder, model, lora=False, reads_files=True, version="default", **model_config):
        self.folder, self.reads_files, self.version = Path(folder), reads_files, version
        self.tensors, self.adapters, self.events, self.generations, self.announced = {}, {}, [], 0, None
        quantization = json.loads(Path(model, "config.json").read_text()).get("quantization_config", {})
        self.config = {
            "model_config": {
                "model": str(model),
                "quantization": quantization.get("quant_method"),
                "dtype": "torch.bfloat16",
                "logprobs_mode": "processed_logprobs",
                "return_sampling_mask": False,
                **model_config,
            },
            "load_config": {"load_format": "auto"},
            "lora_config": {"max_lora_rank": 16, "target_modules": None} if lora else None,
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": {"backend": "nccl"},
        }

    def receive(self, items):
        items = [(key, tensor.detach().cpu().clone(memory_format=torch.contiguous_format)) for key, tensor in items]
        self.tensors.update(items)
        return items

    def load_adapter(self, name, path):
        if not (self.config["lora_config"] and self.reads_files):
            raise ValueError(f"No adapter found for {path}")
        self.adapters[name] = path

    def generate(self, adapter, prompts):
        """The tokens of a completion for each prompt. They differ, so that the rewards do."""
        (folder := self.folder / str(self.generations)).mkdir(parents=True)
        save_file(self.tensors, folder / "sent.safetensors")
        if adapter in self.adapters:
            shutil.copytree(self.adapters[adapter], folder / "adapter")
        self.tensors, self.generations = {}, self.generations + 1
        return [[10 + 7 * number, 20 + torch.distributed.get_rank(), 2] for number in range(len(prompts))]

    def answer(self, path, request):
        """The body of the server's answer."""
        name = self.config["model_config"]["model"]
        match path:
            case "/v1/models":
                return {"data": [{"id": name}]}
            case "/server_info":
                return {"vllm_config": self.config}
            case "/weight_info":
                return {"weight_version": self.version}
            case "/update_weight_version":
                self.version = request["new_version"]
            case "/v1/load_lora_adapter":
                assert request["load_inplace"]
                self.load_adapter(request["lora_name"], request["lora_path"])
            case "/update_weights":
                self.announced = request["update_info"]
            case "/finish_weight_update":
                assert self.announced == self.broadcast, "the tensors are not those that were announced"
            case "/v1/completions":
                assert request["model"] == name or request["model"] in self.adapters
                prompts = [each for each in request["prompt"] for _ in range(request["n"])]
                return {"choices": list(map(_choice, prompts, self.generate(request["model"], prompts)))}
            case _:
                self.events.append(request.get("method", path))
        return {"success": True}

    def produce(self, iterator, **options):
        """Stands for the NCCL broadcast."""
        rows = [(key, str(each.dtype)[6:], list(each.shape)) for key, each in self.receive(iterator)]
        self.broadcast = dict(zip(("names", "dtype_names", "shapes"), map(list, zip(*rows, strict=True)), strict=True))

    def llm(self, model, enable_lora=False, max_lora_rank=16, **options):
        """Stands for `vllm.LLM`."""
        self.config["lora_config"] = {"max_lora_rank": max_lora_rank} if enable_lora else None
        self.events.append({"max_lora_rank": max_lora_rank, **options} if enable_lora else "no LoRA")

        def generate(prompts, lora_request=None, **options):
            completions = self.generate(lora_request and lora_request.lora_int_id, prompts)
            return [_output(each["prompt_token_ids"], ids) for each, ids in zip(prompts, completions, strict=True)]

        worker = SimpleNamespace(
            model_runner=SimpleNamespace(model=SimpleNamespace(load_weights=self.receive)),
            reload_weights=lambda weights_iterator: (self.events.append("reload"), self.receive(weights_iterator)),
        )
        engine = SimpleNamespace(
            model_config=SimpleNamespace(dtype=torch.bfloat16),
            model_executor=SimpleNamespace(driver_worker=worker),
            add_lora=lambda request: self.load_adapter(request.lora_int_id, request.lora_path),
            remove_lora=self.adapters.pop,
        )
        return SimpleNamespace(
            llm_engine=engine,
            generate=generate,
            sleep=lambda level: self.events.append(f"sleep {level}"),
            wake_up=lambda tags: self.events.append(f"wake {tags[0]}"),
            reset_prefix_cache=lambda: self.events.append("/reset_prefix_cache"),
        )


def _choice(prompt, ids):
    logprobs = {"tokens": list(map(str, ids)), "token_logprobs": [-4.0] * len(ids), "top_logprobs": [None] * len(ids)}
    return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs}


def _output(prompt, ids):
    logprobs = [{each: SimpleNamespace(rank=1, logprob=-4.0)} for each in ids]
    return SimpleNamespace(prompt_token_ids=prompt, outputs=[SimpleNamespace(token_ids=ids, logprobs=logprobs)])


def _handler(recorder):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            try:
                status, body = 200, recorder.answer(self.path.partition("?")[0], request)
            except (AssertionError, ValueError) as error:
                status, body = 500, str(error)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_GET = do_POST

        def log_message(self, *args):
            pass

    return Handler


@contextlib.contextmanager
def installed(recorder):
    """Gives TRL the recorder under the names that it imports from vLLM. Yields the URL of the recorder's server."""
    from trl.generation import vllm_client, vllm_generation

    with ThreadingHTTPServer(("127.0.0.1", 0), _handler(recorder)) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        names = {
            "is_vllm_available": lambda **options: True,
            "LLM": recorder.llm,
            "SamplingParams": dict,
            "_HAS_STATEFUL_TRAINER_ENGINE": True,
            "packed_nccl_broadcast_producer": recorder.produce,
        }
        for name, value in names.items():
            for module in (vllm_client, vllm_generation):
                patch.setattr(module, name, value, raising=False)
        # It opens vLLM's own NCCL group.
        patch.setattr(vllm_client.VLLMClient, "init_communicator", lambda self, device: None)
        patch.setitem(sys.modules, "vllm.lora.request", SimpleNamespace(LoRARequest=LoRARequest))
        patch.setitem(os.environ, "NO_PROXY", "127.0.0.1")
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def grpo(engine, path, folder, mode="server", lora=None, server=None, unfrozen=None, steps=2, **options):
    """Trains with GRPO, and generates once more. The adapter of that moment is saved in `folder/trained`.

    Returns vLLM's events, and the most frozen bytes that ZeRO-3 held gathered while a tensor was handed over.
    """
    import datasets
    import trl

    from tests.support import trainers

    rank = torch.distributed.get_rank()
    recorder = Recorder(f"{folder}/rank{rank}", **{"model": path, **(server or {})})
    with installed(recorder) as url:
        options |= {"use_vllm": True, "vllm_mode": mode, "vllm_server_base_url": url, "max_steps": steps}
        options |= {"num_generations": 2, "max_completion_length": 3}
        args = trainers.arguments(engine, f"{folder}/out", trl.GRPOConfig, **options)
        model = jobs.add_lora(jobs.load(path), **lora or {})
        if unfrozen:
            model.get_base_model().get_parameter(unfrozen).requires_grad_()
        rows = datasets.Dataset.from_list([{"prompt": "5 6 7"}] * 8)
        trainer = trl.GRPOTrainer(model, _reward, args, rows, processing_class=trainers.tokenizer())
        trainer.train()
        trainers.assert_engine(trainer, engine)
        peaks, receive = [0], recorder.receive

        def measuring(items):
            return receive(item for item in items if peaks.append(_gathered_bytes(model)) is None)

        recorder.receive = measuring
        trainer.vllm_generation.sync_weights()
        trainer.vllm_generation.generate([[5, 6, 7]] * 2, None, 2)
        trainer.save_model(f"{folder}/trained")
    return recorder.events, max(peaks)


def _gathered_bytes(model):
    """The bytes of frozen parameters that ZeRO-3 has gathered."""
    return sum(each.nbytes for each in model.parameters() if hasattr(each, "ds_id") and not each.requires_grad)


def _reward(completion_ids, **others):
    return [float(sum(ids)) for ids in completion_ids]
