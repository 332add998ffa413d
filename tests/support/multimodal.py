"""Tiny multimodal models, batches with and without media, and jobs in which each rank gets its own kind."""

import functools

import torch
import torch.distributed as dist
import transformers as tf

from tests.support import jobs, trainers
from tests.support.checkpoints import checkpoint
from tests.support.ranks import require, scratch

IMAGE, VIDEO, AUDIO, START = 100, 99, 98, 97
_TEXT = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "pad_token_id": 0}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
_CLIP = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_CLIP |= {"image_size": 16, "patch_size": 8}


def _qwen_vl(kind, text=(), **vision):
    rope = {"rope_type": "default", "mrope_section": [6, 6, 4]}
    vision |= {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    return tf.AutoConfig.for_model(
        kind,
        text_config={**_TEXT, "head_dim": 32, "rope_scaling": rope, **dict(text)},
        vision_config={**vision, "patch_size": 4, "initializer_range": 0.1},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
    )


_CONFIGS = {
    "qwen2_5_vl": lambda: _qwen_vl("qwen2_5_vl", fullatt_block_indexes=[1], window_size=16),
    "qwen3_vl": lambda: _qwen_vl("qwen3_vl", deepstack_visual_indexes=[0], num_position_embeddings=16),
    "qwen3_vl_moe": lambda: _qwen_vl(
        "qwen3_vl_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        deepstack_visual_indexes=[0],
        num_position_embeddings=16,
    ),
    "llava_next": lambda: tf.LlavaNextConfig(
        vision_config=tf.CLIPVisionConfig(**_CLIP),
        text_config=tf.LlamaConfig(**_TEXT),
        image_token_index=IMAGE,
        image_grid_pinpoints=[[16, 16]],
    ),
    "qwen2_audio": lambda: tf.Qwen2AudioConfig(
        audio_config={"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
        | {"num_mel_bins": 8, "max_source_positions": 8},
        text_config=dict(_TEXT),
        audio_token_index=AUDIO,
    ),
    "mllama": lambda: tf.MllamaConfig(
        vision_config={**_CLIP, "attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
        | {"vision_output_dim": 128},
        text_config={**_TEXT, "cross_attention_layers": [1], "rope_scaling": {"rope_type": "default"}},
        image_token_index=IMAGE,
    ),
}


def _auto(kind):
    old = kind == "llava" and not hasattr(tf, "AutoModelForImageTextToText")
    return (
        "AutoModelForSeq2SeqLM"
        if "audio" in kind
        else "AutoModelForVision2Seq"
        if old
        else "AutoModelForImageTextToText"
    )


@functools.cache
def folder(kind):
    """The checkpoint of a tiny model of this kind."""
    if kind == "llava":
        return checkpoint(kind)
    require("transformers>=4.57")
    torch.manual_seed(0)
    getattr(tf, _auto(kind)).from_config(_CONFIGS[kind]()).save_pretrained(path := scratch())
    return path


def build(kind, path, adapted, dtype="float32"):
    """A 4-bit model with LoRA on its `text` layers, on its `towers`, or on `all` of them."""
    model = jobs.load(path, auto=_auto(kind), storage=dtype, dtype=dtype)
    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and "head" not in name]
    text = [name for name in linear if "language_model" in name]
    targets = {"text": text, "towers": sorted(set(linear) - set(text)), "all": linear}[adapted]
    return jobs.add_lora(model, dtype, target_modules=targets)


def batch(kind, media, seed):
    """One row of 24 tokens. `media` has `i` for an image, `v` for a video and `a` for audio."""
    generator = torch.Generator().manual_seed(seed)
    noise = functools.partial(torch.randn, generator=generator)
    ids, inputs = torch.randint(3, 90, (1, 24), generator=generator), {}
    if "qwen" in kind and "vl" in kind:
        for letter, first, token, name in (("i", 1, IMAGE, "image"), ("v", 7, VIDEO, "video")):
            if letter in media:
                ids[0, first], ids[0, first + 1 : first + 5] = START, token
                inputs["pixel_values" + "_videos" * (letter == "v")] = noise(16, 96)
                inputs[f"{name}_grid_thw"] = torch.tensor([[1, 4, 4]])
        if not tf.__version__.startswith("4."):
            inputs["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
    elif "a" in media:
        ids[0, 2:6] = AUDIO
        inputs = {"input_features": noise(1, 8, 16), "feature_attention_mask": torch.ones(1, 16, dtype=torch.long)}
    elif "i" in media and kind == "llava_next":
        ids[0, 2:12] = IMAGE
        inputs = {"pixel_values": noise(1, 2, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]])}
    elif "i" in media:
        ids[0, 2 : 3 if tf.__version__ < "4.47" else 6] = IMAGE  # Those expand one token by themselves.
        inputs = {"pixel_values": noise(1, 3, 16, 16)}
    labels = ids.masked_fill(torch.arange(24) < 12, -100)
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    return {key: value.to(jobs.DEVICE) for key, value in inputs.items()}


def batches(kind, schedule):
    """For each entry of `schedule`, such as `"i|"`, each rank's batch."""
    return [
        [batch(kind, media, 10 * step + rank) for rank, media in enumerate(entry.split("|"))]
        for step, entry in enumerate(schedule)
    ]


def own_tokens(model, rows):
    """What this rank generates from its one of `rows`."""
    inputs = {key: value for key, value in rows[dist.get_rank()].items() if key != "labels"}
    return model.eval().generate(**inputs, max_new_tokens=3, min_new_tokens=3, do_sample=False).tolist()


def adapter_of(model):
    """The trained parameters in full, end to end."""
    values = []
    for parameter in jobs.trainable(model):
        with jobs.gathered([parameter]):  # Older DeepSpeed gathers several at once unreliably.
            full = parameter.full_tensor() if hasattr(parameter, "placements") else parameter
            values.append(full.detach().flatten().to("cpu", copy=True))
    return torch.cat(values).numpy()


def unsharded(kind, path, adapted, schedule, accumulation=1, checkpointing=None, **options):
    """The losses and adapter of plain SGD on all ranks' batches, then the loss and tokens for the first ones."""
    model, steps = build(kind, path, adapted), batches(kind, schedule)
    jobs.enable_checkpointing(model, checkpointing)
    optimizer, losses = torch.optim.SGD(jobs.trainable(model), lr=0.05), []
    for first in range(0, len(steps), accumulation):
        loss = torch.stack([model(**row).loss for rows in steps[first : first + accumulation] for row in rows]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        losses.append(torch.stack([model.eval()(**row).loss for row in steps[0]]).mean().item())
    return losses, adapter_of(model), own_tokens(model, steps[0])


def make_trainer(engine, kind, path, adapted, schedule, accumulation=1, checkpointing=None, sft=False, **options):
    """A Trainer that gives each rank its batches of `schedule`, in order."""
    rows = [row for step in batches(kind, schedule) for row in step]
    if sft:
        import trl

        options |= {"cls": trl.SFTConfig, "dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None}
    args = trainers.arguments(
        engine,
        scratch(),
        max_steps=len(schedule) // accumulation,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        learning_rate=0.05,
        max_grad_norm=0,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        label_names=["labels"],
        prediction_loss_only=True,
        **{"bf16": False, **options},
    )
    model = build(kind, path, adapted, "bfloat16" if args.bf16 else "float32")
    jobs.enable_checkpointing(model, checkpointing)
    if sft:
        import datasets

        placeholder = datasets.Dataset.from_dict({"input_ids": [[1]]})
        trainer = trl.SFTTrainer(model, args, train_dataset=placeholder, processing_class=trainers.tokenizer())
        trainer.train_dataset = rows
    else:
        trainer = trainers.trainer(model, args, rows)
    trainer.eval_dataset = rows[: dist.get_world_size()]
    trainer.data_collator = lambda rows: dict(rows[0])
    trainer._get_train_sampler = lambda *args: torch.utils.data.SequentialSampler(rows)
    return trainer
