"""The two places where TRL runs vLLM, behind the same methods: a server, and an engine inside each rank."""

import functools
import itertools
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from quantshard.errors import UnsupportedSetupError
from quantshard.sync import adapter
from quantshard.sync.update import Update

_MERGED = "quantshard-merged"
"""The weight version of a server whose tensors are no longer its checkpoint's."""


class Server:
    """A vLLM server, which only the main process talks to. `client` is TRL's `VLLMClient`."""

    def __init__(self, client: Any) -> None:
        self._client, self._base_name = client, client.model
        self._config: Mapping[str, Any] = client.get_server_info()
        self._adapter_name = f"policy-{uuid.uuid4().hex}"
        self.is_quantized = self._config["model_config"].get("quantization") is not None
        self.dtype = getattr(torch, self._config["model_config"]["dtype"].removeprefix("torch."))

    def start_from_checkpoint(self, name: str) -> None:
        """Make sure that the server has the values of the checkpoint `name`, which will not be sent."""
        model = self._config["model_config"]
        served = [Path(each).name.lower() for each in (model["model"], self._base_name)]
        if Path(name).name.lower() not in served or self._config["load_config"]["load_format"] == "dummy":
            raise UnsupportedSetupError(
                f"The vLLM server must load the checkpoint that is trained, {name}, since its frozen weights are not "
                f"sent. Start it on that. If {model['model']} is a copy, give that name as --served-model-name."
            )
        response = self._client.session.get(f"{self._client.base_url}/weight_info")
        if response.status_code != 200 or response.json()["weight_version"] != "default":  # After an earlier job.
            self._post("collective_rpc", method="reload_weights")
            self._set_version("default")

    def adapter_obstacle(self, model: Any) -> str | None:
        """Why this server cannot take the model's adapter. None if it may."""
        if not (lora := self._config["lora_config"]):
            return "the server was started without --enable-lora"
        if self._config["parallel_config"]["data_parallel_size"] > 1:
            return "an adapter would reach only one of the server's data-parallel replicas"
        if lora.get("target_modules"):
            return "the server ignores adapters outside its --lora-target-modules"
        if lora["max_lora_rank"] < (rank := adapter.rank_of(model)):
            return f"the adapter's rank of {rank} is above the server's --max-lora-rank"
        return None

    def load_adapter(self, folder: Path) -> None:
        self._client.model = self._base_name  # Until it has been taken.
        request = {"lora_name": self._adapter_name, "lora_path": str(folder), "load_inplace": True}
        self._post("v1/load_lora_adapter", **request, is_3d_lora_weight=True)
        self._client.model = self._adapter_name

    def load_tensors(self, update: Update) -> None:
        metadata = [
            (key, str(dtype).removeprefix("torch."), list(shape)) for key, (dtype, shape) in update.entries.items()
        ]
        self._set_version(_MERGED)
        self._client.update_named_params(metadata, update.tensors)

    def _set_version(self, version: str) -> None:
        """A server that has no weight versions answers 404, and is reloaded at the start of every job."""
        self._client.session.post(f"{self._client.base_url}/update_weight_version", json={"new_version": version})

    def _post(self, path: str, **fields: Any) -> None:
        """vLLM answers a refusal with 500, which TRL's session would retry and then raise without the reason."""
        import requests

        response = requests.post(f"{self._client.base_url}/{path}", json=fields, headers=self._client.session.headers)
        if response.status_code != 200:
            raise RuntimeError(f"/{path} answered {response.status_code}: {response.text[:300]}")


class Colocated:
    """vLLM's `LLM` in this process, which has loaded the checkpoint that is trained."""

    def __init__(self, llm_class: Any, model: Any, is_quantized: bool, options: dict[str, Any]) -> None:
        self.is_quantized, self._numbers, self._request = is_quantized, itertools.count(1), None
        self._takes_adapter = is_quantized and adapter.unsupported_reason(model) is None
        if self._takes_adapter:
            rank = min(each for each in adapter.RANKS if each >= adapter.rank_of(model))
            options |= {"enable_lora": True, "max_lora_rank": rank}
            options |= {"enable_mixed_moe_lora_format": True} if adapter.has_experts(model) else {}
        self.llm = llm = llm_class(**options, revision=getattr(model.config, "_commit_hash", None))
        self.dtype = llm.llm_engine.model_config.dtype
        llm.generate = functools.partial(self._generate, llm.generate)
        # At level 2, sleep would discard the frozen weights. At level 1 they wait in RAM.
        llm.sleep = functools.partial(lambda sleep, level: sleep(level=1), llm.sleep)

    def start_from_checkpoint(self, name: str) -> None:
        """It has only just loaded it."""

    def adapter_obstacle(self, model: Any) -> str | None:
        return None if self._takes_adapter else "vLLM runs this model in 16 bits, in the same process"

    def load_adapter(self, folder: Path) -> None:
        from vllm.lora.request import LoRARequest

        if self._request:
            self.llm.llm_engine.remove_lora(self._request.lora_int_id)
        self._request, number = None, next(self._numbers)
        request = LoRARequest(f"policy-{number}", number, str(folder), is_3d_lora_weight=True)
        self.llm.llm_engine.add_lora(request)
        self._request = request

    def load_tensors(self, update: Update) -> None:
        self._request = None
        worker = self.llm.llm_engine.model_executor.driver_worker
        if self.is_quantized:  # Its kernels need their own layout, which only a reload makes.
            worker.reload_weights(weights_iterator=update.tensors)
        else:
            for item in update.tensors:
                worker.model_runner.model.load_weights([item])

    def _generate(self, generate: Any, *args: object, **kwargs: object) -> object:
        return generate(*args, **{"lora_request": self._request, **kwargs})
