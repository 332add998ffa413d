"""Jobs whose step is both planned and measured. Each is a checkpoint's shape, and the options of `quantshard plan`."""

from typing import Any, NamedTuple


def _dense(name: str, kind: str, *sizes: int, **more: Any) -> dict[str, Any]:
    keys = ["vocab_size", "hidden_size", "intermediate_size"]
    keys += ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    return {"architectures": [f"{name}ForCausalLM"], "model_type": kind, **dict(zip(keys, sizes, strict=True)), **more}


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CONFIGS = {
    "llama2-7b": _dense("Llama", "llama", 32000, 4096, 11008, 32, 32, 32),
    "llama2-70b": _dense("Llama", "llama", 32000, 8192, 28672, 80, 64, 8),
    "codellama-34b-awq": _dense("Llama", "llama", 32000, 8192, 22016, 48, 64, 8, quantization_config=_AWQ),
    "llama3-8b": _dense("Llama", "llama", 128256, 4096, 14336, 32, 32, 8),
    "qwen2.5-32b-awq": _dense("Qwen2", "qwen2", 152064, 5120, 27648, 64, 40, 8, quantization_config=_AWQ),
    "qwen3-14b-fp8": _dense("Qwen3", "qwen3", 151936, 5120, 17408, 40, 40, 8, quantization_config=_FP8),
    "mistral-24b-gptq": _dense(
        "Mistral",
        "mistral",
        131072,
        5120,
        32768,
        40,
        32,
        8,
        head_dim=128,
        sliding_window=None,
        quantization_config=_GPTQ,
    ),
    "gemma3-27b": _dense("Gemma3", "gemma3_text", 262208, 5376, 21504, 62, 32, 16, head_dim=128, sliding_window=1024),
    "mixtral-8x7b": _dense("Mixtral", "mixtral", 32000, 4096, 14336, 32, 32, 8),
    "gpt-oss-20b": _dense(
        "GptOss",
        "gpt_oss",
        201088,
        2880,
        2880,
        24,
        64,
        8,
        num_local_experts=32,
        quantization_config={"quant_method": "mxfp4"},
    ),
}


class Setup(NamedTuple):
    shape: str
    options: str
    in_trainer: bool = False
    """With `bf16=True` and peft's float32 adapter, where the others have a plain loop and a 16-bit one."""
    in_trl: bool = False
    """By the command that the plan prints, and so with the plan's defaults."""
    steps: int = 3

    @property
    def arguments(self) -> list[str]:
        """The options, after those that describe the script which runs the job."""
        script = f"--loss full --storage bfloat16 --lora-dtype {'float32' if self.in_trainer else 'bfloat16'}"
        return [*([] if self.in_trl else script.split()), *self.options.split()]


def _in_trl(shape: str, options: str, steps: int = 3) -> Setup:
    return Setup(shape, options, in_trl=True, steps=steps)


HELD_OUT = {
    "405b": Setup("405b", "--gpus 8 --seq-len 2048"),
    "70b-long": Setup("70b", "--gpus 16 --engine fsdp2 --seq-len 8192 --lora-rank 64"),
    "8b-fsdp1": Setup("llama3-8b", "--gpus 4 --engine fsdp1 --seq-len 1024 --batch-size 4 --double-quant"),
    "8b-no-checkpointing": Setup("llama3-8b", "--gpus 2 --seq-len 1024 --no-checkpointing --lora-dropout 0.05"),
    "8b-trainer": Setup("llama3-8b", "--gpus 4 --seq-len 2048 --lora-rank 64", True),
    "fp8-trainer": Setup(
        "qwen3-14b-fp8", "--gpus 2 --engine fsdp2 --seq-len 1024 --lora-rank 128 --lora-dtype float32", True
    ),
    "gemma-zero3": Setup("gemma3-27b", "--gpus 8 --seq-len 4096 --storage uint8"),
    "mixtral": Setup("mixtral-8x7b", "--gpus 8 --seq-len 4096 --quantize-experts --gather-experts"),
    "qwen3-30b": Setup(
        "qwen3-30b", "--gpus 4 --engine fsdp2 --seq-len 1024 --batch-size 2 --quantize-experts --gather-experts"
    ),
    "gpt-oss-20b": Setup("gpt-oss-20b", "--gpus 2 --engine fsdp1 --seq-len 4096 --lora-targets attention"),
    "7b-32k": Setup("llama2-7b", "--gpus 8 --seq-len 32768 --storage uint8"),
    "gptq-defaults": Setup(
        "mistral-24b-gptq", "--gpus 4 --seq-len 384 --lora-rank 64 --deepspeed benchmarks/zero3_defaults.json"
    ),
    "gemma-8-bits": Setup("gemma3-27b", "--gpus 8 --bits 8 --seq-len 256"),
    "qwen3-30b-16-bit-experts": Setup("qwen3-30b", "--gpus 12 --engine fsdp2 --seq-len 512 --lora-rank 8"),
    "8b-offloaded": Setup("llama3-8b", "--gpus 2 --seq-len 1024 --deepspeed benchmarks/zero3_offload.json"),
    "gpt-oss-trainer": Setup("gpt-oss-20b", "--gpus 4 --seq-len 1024 --lora-targets attention --gather-experts", True),
    # These two peak in a layer's backward pass, which keeps dequantized weights. Most others peak in the loss.
    "llama2-70b": Setup("llama2-70b", "--gpus 16 --seq-len 2048 --storage uint8"),
    "34b-dropout": Setup("codellama-34b-awq", "--gpus 8 --engine fsdp2 --seq-len 1024 --lora-dropout 0.05"),
}
"""Nothing in the planner follows from their measurements."""
USED = {
    "8b-8-bits": Setup("llama3-8b", "--gpus 4 --bits 8 --seq-len 512 --lora-targets q_proj,v_proj"),
    "awq": Setup("qwen2.5-32b-awq", "--gpus 4 --seq-len 512 --deepspeed benchmarks/zero3_defaults.json"),
    "gemma-fsdp2": Setup("gemma3-27b", "--gpus 4 --engine fsdp2 --seq-len 512"),
    "mixtral-16-bit-experts": Setup("mixtral-8x7b", "--gpus 16 --engine fsdp2 --seq-len 1024"),
    "gptq": Setup("mistral-24b-gptq", "--gpus 8 --seq-len 256 --deepspeed benchmarks/zero3_lean.json"),
}
"""The planner was corrected after these were measured."""
LONG_HELD_OUT = {
    "70b-131k": _in_trl("70b", "--gpus 8 --seq-len 131072 --sequence-parallel 8 --activation-offloading", 2),
    "gptq-ring": _in_trl(
        "mistral-24b-gptq", "--gpus 16 --engine fsdp2 --seq-len 49152 --sequence-parallel 8 --lora-dropout 0.05"
    ),
    "gemma-offloaded": _in_trl("gemma3-27b", "--gpus 4 --engine fsdp2 --seq-len 6144 --activation-offloading"),
    "awq-ulysses": _in_trl(
        "qwen2.5-32b-awq", "--gpus 4 --seq-len 8192 --batch-size 2 --sequence-parallel 2 --lora-rank 64"
    ),
    "70b-32k": _in_trl("70b", "--gpus 8 --seq-len 32768", 2),
}
"""As `HELD_OUT`, for the chunked loss, activation offloading and sequence parallelism."""
LONG_USED = {
    "8b-chunked": _in_trl("llama3-8b", "--gpus 8 --seq-len 12288"),
    "8b-ulysses": _in_trl("llama3-8b", "--gpus 8 --seq-len 32768 --sequence-parallel 4 --activation-offloading"),
    "8b-ring": _in_trl("llama3-8b", "--gpus 4 --engine fsdp2 --seq-len 32768 --sequence-parallel 4"),
    "8b-fsdp2-offloaded": _in_trl("llama3-8b", "--gpus 4 --engine fsdp2 --seq-len 6144 --activation-offloading"),
}
"""These were measured while those parts of the planner were written."""
ALL = HELD_OUT | USED | LONG_HELD_OUT | LONG_USED
