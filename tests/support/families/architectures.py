"""Each family's config.json at tiny sizes. The types, class names and kinds of layer are the published ones."""

_SIZES = {"vocab_size": 128, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "pad_token_id": 0}
_TEXT = {**_SIZES, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_SIGMOID = {**_ROUTING, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_LATENT = {
    **_SIZES,
    **_SIGMOID,
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "first_k_dense_replace": 1},
}
_INDEXER = {"index_n_heads": 4, "index_head_dim": 32, "index_topk": 512}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}

_DEEPSEEK_V4 = {
    **_TEXT,
    **_ROUTING,
    **_INDEXER,
    **{"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "n_routed_experts": 4},
    **{"num_key_value_heads": 1, "head_dim": 64, "qk_rope_head_dim": 16, "hc_sinkhorn_iters": 2},
    **{"q_lora_rank": 128, "o_lora_rank": 192, "o_groups": 2},
}
_QWEN3_5 = {
    **_TEXT,
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{side}_head_dim": 32 for side in ("key", "value")},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}
_QWEN3_5_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}
_GEMMA4 = {
    **_TEXT,
    **{"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0},
    **{"attention_k_eq_v": True, "global_head_dim": 64, "num_global_key_value_heads": 1},
}
_GEMMA4_TOWER = {**_TOWER, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}


def _config(model_type, architecture, fields=None, **more):
    return {"model_type": model_type, "architectures": [architecture], "dtype": "bfloat16", **(fields or {}), **more}


def _with_tower(model_type, architecture, text, vision, **more):
    return _config(model_type, architecture, text_config=text, vision_config=vision, **more)


def _own_code(module, prefix):
    classes = {"AutoConfig": f"configuration_{module}.{prefix}Config"}
    return {"auto_map": classes | {"AutoModelForCausalLM": f"modeling_{module}.{prefix}ForCausalLM"}}


ARCHITECTURES = {
    "llama": _config("llama", "LlamaForCausalLM", _TEXT),
    "llama4": _with_tower(
        "llama4",
        "Llama4ForConditionalGeneration",
        {**_TEXT, "intermediate_size": 128, "intermediate_size_mlp": 384, "num_local_experts": 4},
        {**_TOWER, "intermediate_size": 128, "image_size": 28, "projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "qwen3": _config("qwen3", "Qwen3ForCausalLM", _TEXT),
    "qwen3_moe": _config("qwen3_moe", "Qwen3MoeForCausalLM", _TEXT | _ROUTING, num_experts=4),
    "qwen3_5": _with_tower("qwen3_5", "Qwen3_5ForConditionalGeneration", _QWEN3_5, _QWEN3_5_TOWER),
    "qwen3_5_moe": _with_tower(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        {**_QWEN3_5, **_ROUTING, "num_experts": 4, "shared_expert_intermediate_size": 128},
        _QWEN3_5_TOWER,
    ),
    "deepseek_v3": _config("deepseek_v3", "DeepseekV3ForCausalLM", _LATENT | _own_code("deepseek", "DeepseekV3")),
    "deepseek_v32": _config("deepseek_v32", "DeepseekV32ForCausalLM", _LATENT | _INDEXER),
    "deepseek_v4": _config("deepseek_v4", "DeepseekV4ForCausalLM", _DEEPSEEK_V4, expert_dtype="fp4"),
    "deepseek_ref": _config("deepseek_ref", "DeepseekV4ForCausalLM", _DEEPSEEK_V4),
    "kimi_k2": _config("kimi_k2", "DeepseekV3ForCausalLM", _LATENT | _own_code("deepseek", "DeepseekV3")),
    "kimi_k25": _with_tower(
        "kimi_k25",
        "KimiK25ForConditionalGeneration",
        {**_LATENT, "model_type": "kimi_k2"},
        {**_TOWER, "_attn_implementation": "flash_attention_2"},
        projection_hidden_size=32,
        tie_word_embeddings=False,
    ),
    "glm_moe_dsa": _config("glm_moe_dsa", "GlmMoeDsaForCausalLM", _LATENT | _INDEXER),
    "minimax_m2": _config(
        "minimax_m2",
        "MiniMaxM2ForCausalLM",
        {**_TEXT, "intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2},
        **_own_code("minimax_m2", "MiniMaxM2"),
    ),
    "minimax_m3": _with_tower(
        "minimax_m3_vl",
        "MiniMaxM3SparseForConditionalGeneration",
        {
            **_TEXT,
            **{"intermediate_size": 128, "dense_intermediate_size": 384, "shared_intermediate_size": 128},
            **{"num_local_experts": 4, "num_experts_per_tok": 2, "moe_layer_freq": [0, 1], "rotary_dim": 16},
            "sparse_attention_config": {
                **{"sparse_attention_freq": [0, 1], "sparse_index_dim": 32, "sparse_num_index_heads": 2},
                **{"sparse_block_size": 16, "sparse_topk_blocks": 16},
            },
        },
        _TOWER,
        projector_hidden_size=64,
    ),
    "mimo_v2_flash": _config(
        "mimo_v2_flash",
        "MiMoV2FlashForCausalLM",
        {
            **_TEXT,
            **_SIGMOID,
            "head_dim": 192,
            "v_head_dim": 128,
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ),
    "step3p7": _with_tower(
        "step3p7",
        "Step3p7FlashForCausalLM",
        {
            **_TEXT,
            **_SIGMOID,
            "share_expert_dim": 128,
            "moe_layers_enum": "1",
            "sliding_window": 64,
            "layer_types": ["full_attention", "sliding_attention"],
        },
        {**_TOWER, "image_size": 56},
    ),
    "gemma4": _with_tower("gemma4", "Gemma4ForConditionalGeneration", _GEMMA4, _GEMMA4_TOWER),
    "gemma4_moe": _with_tower(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        {**_GEMMA4, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128},
        _GEMMA4_TOWER,
    ),
    "nemotron_h": _config(
        "nemotron_h",
        "NemotronHForCausalLM",
        {**_TEXT, **_SIGMOID, "num_hidden_layers": 3, "hybrid_override_pattern": "M*E", "moe_latent_size": 64},
        **{"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16},
        moe_shared_expert_intermediate_size=128,
    ),
    "gpt_oss": _config("gpt_oss", "GptOssForCausalLM", _TEXT, num_local_experts=4, num_experts_per_tok=2),
}
