"""Tiny random checkpoints, written once per test run."""

import functools
import json
from pathlib import Path

import torch
import transformers as tf

from tests.support import jobs
from tests.support.ranks import have, ranks, require, scratch

VOCABULARY = 101
_TEXT = {"vocab_size": VOCABULARY, "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
_SMALL = {**_TEXT, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "initializer_range": 0.1}
_STACK = {"layers": 1, "attention_heads": 2, "ffn_dim": 96}
_SEQ2SEQ = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in _STACK.items()}
_SEQ2SEQ |= {"vocab_size": VOCABULARY, "d_model": 64, "init_std": 0.1}

_REMOTE_CODE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class OwnConfig(PretrainedConfig):
    model_type = "own"


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(101, 48)
        self.q_proj = torch.nn.Linear(48, 80)
        self.gain = torch.nn.Parameter(torch.ones(80))
        self.head = torch.nn.Linear(80, 101)
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, torch.nn.Linear):
            module.weight.data.normal_(std=0.1)

    def forward(self, input_ids, labels, **kwargs):
        logits = self.head(self.q_proj(self.embed(input_ids)) * self.gain)
        return CausalLMOutput(torch.nn.functional.cross_entropy(logits[0].float(), labels[0]), logits)
"""

# Like much remote code: experts that are modules and are skipped without tokens, and layers called with keywords.
_REMOTE_EXPERTS = (
    _REMOTE_CODE[: _REMOTE_CODE.index("class OwnModel")]
    + """
class Expert(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.v_proj = torch.nn.Linear(64, 128, bias=False), torch.nn.Linear(128, 64, bias=False)

    def forward(self, hidden):
        return self.v_proj(self.q_proj(hidden).tanh())


class OwnLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.experts = Expert(), torch.nn.ModuleList(Expert() for _ in range(4))
        self.gain = torch.nn.Parameter(torch.ones(64))

    def forward(self, hidden, routes):
        hidden = hidden * self.gain + self.shared(hidden)
        for route in routes.unique().tolist():
            hidden = hidden + self.experts[route](hidden) * (routes == route)[..., None]
        return hidden


class OwnModel(PreTrainedModel):
    config_class = OwnConfig
    _no_split_modules = ["OwnLayer"]

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens, self.head = torch.nn.Embedding(101, 64), torch.nn.Linear(64, 101)
        self.layers = torch.nn.ModuleList(OwnLayer() for _ in range(4))
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, torch.nn.Linear):
            module.weight.data.normal_(std=0.1)

    def forward(self, input_ids, labels, **kwargs):
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = layer(hidden=hidden, routes=input_ids % 4)
        logits = self.head(hidden)
        return CausalLMOutput(torch.nn.functional.cross_entropy(logits[0].float(), labels[0]), logits)
"""
)


def _llama(**changes):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**{**_SMALL, **changes}))


def _llava():
    vision = tf.CLIPVisionConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=8
    )
    config = tf.LlavaConfig(vision_config=vision, text_config=tf.LlamaConfig(**_SMALL), image_token_index=100)
    return tf.LlavaForConditionalGeneration(config)


def _ernie_vl():
    """Each layer has experts for text, and others for images."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
    experts = {"moe_intermediate_size": [64, 64], "moe_num_experts": 4, "moe_k": 2, "mlp_layer_types": ["sparse"] * 2}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    text = {**_SMALL, **experts, "rope_parameters": rope}
    config = tf.AutoConfig.for_model("ernie4_5_vl_moe", text_config=text, vision_config=vision)
    return tf.AutoModelForImageTextToText.from_config(config)


_EXPERTS = {**_SMALL, "hidden_size": 128, "num_hidden_layers": 4, "num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
_SMALL_EXPERTS = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 128, "head_dim": 32},
    "deepseek_v3": {
        **_LATENT,
        "n_routed_experts": 8,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 1,
    },
    # Its down projection is square, as the real one is, so no shape tells inputs from outputs.
    "gpt_oss": {"num_local_experts": 8, "head_dim": 32, "intermediate_size": 64},
    "llama4_text": {"num_local_experts": 8, "head_dim": 32, "intermediate_size_mlp": 128, "num_experts_per_tok": 1},
}


def _small_experts(kind, **changes):
    settings = {**_SMALL, "intermediate_size": 128, "num_experts_per_tok": 2, **_SMALL_EXPERTS[kind], **changes}
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **settings))
    for name, parameter in model.named_parameters():
        if name.endswith(("proj_bias", "router.weight")):
            parameter.data.normal_(std=0.1)
    return model


_MODELS = {
    "llama": _llama,
    "reseeded": _llama,
    "tied": lambda: _llama(tie_word_embeddings=True),
    # No size is a multiple of the block size, of the word size or of any world size.
    "odd": lambda: _llama(hidden_size=34, intermediate_size=67, num_attention_heads=1, num_key_value_heads=1),
    # EETQ wants multiples of 64.
    "plain": lambda: _llama(intermediate_size=192),
    "whole_blocks": lambda: _llama(intermediate_size=192),  # With AVX-512, stock decodes other widths wrongly.
    "biased": lambda: _llama(intermediate_size=192, attention_bias=True),
    "three_labels": lambda: tf.LlamaForSequenceClassification(_llama(intermediate_size=192, num_labels=3).config),
    "tall": lambda: _llama(num_hidden_layers=8),
    "deep": lambda: _llama(hidden_size=256, intermediate_size=704, num_hidden_layers=8, initializer_range=0.02),
    # Beside this one, the reader's buffers are small.
    "deeper": lambda: _llama(hidden_size=256, intermediate_size=704, num_hidden_layers=16, initializer_range=0.02),
    "wide": lambda: _llama(hidden_size=512, intermediate_size=2816, num_hidden_layers=1),
    # DeepSpeed sends a partition to NVMe only if it has half a million elements.
    "swapped": lambda: _llama(hidden_size=512, intermediate_size=16384, num_hidden_layers=1, initializer_range=0.05),
    "opt": lambda: tf.OPTForCausalLM(tf.OPTConfig(**_SMALL, ffn_dim=96, word_embed_proj_dim=64, dropout=0.0)),
    "odd_opt": lambda: tf.OPTForCausalLM(
        tf.OPTConfig(**{**_SMALL, "hidden_size": 34}, ffn_dim=67, word_embed_proj_dim=34, dropout=0.0)
    ),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=2)),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(vocab_size=VOCABULARY, d_model=64, d_kv=16, d_ff=96, num_layers=1, decoder_start_token_id=0)
    ),
    "bart": lambda: tf.BartForConditionalGeneration(tf.BartConfig(**_SEQ2SEQ)),
    "marian": lambda: tf.MarianMTModel(tf.MarianConfig(**_SEQ2SEQ, pad_token_id=0, decoder_start_token_id=0)),
    "bert": lambda: tf.BertForMaskedLM(tf.BertConfig(**_SMALL)),
    "roberta": lambda: tf.RobertaForMaskedLM(tf.RobertaConfig(**_SMALL)),
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**_SMALL, image_size=16, patch_size=8)),
    "llava": _llava,
    "mixtral": lambda: tf.MixtralForCausalLM(
        tf.MixtralConfig(**{**_EXPERTS, "intermediate_size": 256}, num_local_experts=8)
    ),
    "qwen3_moe": lambda: tf.Qwen3MoeForCausalLM(
        tf.Qwen3MoeConfig(**_EXPERTS, moe_intermediate_size=128, num_experts=16, head_dim=32)
    ),
    "wide_gpt_oss": lambda: _small_experts("gpt_oss", hidden_size=256, intermediate_size=256, num_local_experts=16),
    "ernie_vl": _ernie_vl,
    "small_two_experts": lambda: _small_experts("mixtral", num_local_experts=2),
    "small_vocabulary_1000": lambda: _small_experts("mixtral", vocab_size=1000),
    **{f"small_{kind}": functools.partial(_small_experts, kind) for kind in _SMALL_EXPERTS},
}


@functools.cache
def checkpoint(kind="llama", layout="single"):
    """The folder of a tiny bfloat16 model. `layout` is "single", "sharded" or "bin"."""
    if layout == "bin" and have("transformers>=4.52"):
        require("torch>=2.6")  # transformers refuses to unpickle before that.
    folder = Path(scratch())
    torch.manual_seed(int(kind == "reseeded"))
    if kind.startswith("remote"):
        (folder / "own.py").write_text(_REMOTE_CODE if kind == "remote" else _REMOTE_EXPERTS)
        auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
        (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
        config = tf.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        model = tf.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    else:
        model = _MODELS[kind]()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Constant norms and biases would hide a misplaced shard.
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="40KB" if layout == "sharded" else "1GB")
    if layout == "bin":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return str(folder)


def _save_quantized(path, folder, **settings):
    if torch.distributed.get_rank() == 0:
        jobs.load(path, **settings).save_pretrained(folder)


@functools.cache
def prequantized(kind="llama", **settings):
    """The folder of a tiny model that stock transformers has quantized with bitsandbytes and saved."""
    folder = scratch()
    ranks("stock").run(_save_quantized, checkpoint(kind), folder, **settings)
    return folder


def for_peaks(way, kind, bits=4):
    """A checkpoint for measuring a load's peak memory.

    It is prequantized before bitsandbytes 0.50, whose CPU kernel makes temporaries larger than a tiny model.
    """
    is_wasteful = bits == 4 and jobs.DEVICE == "cpu" and have("bitsandbytes<0.50")
    return prequantized(kind) if is_wasteful and way != "stock" else checkpoint(kind)
