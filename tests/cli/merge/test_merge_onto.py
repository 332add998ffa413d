"""`merge` adds the adapter to the values that the base had in training, and refuses another base."""

import contextlib
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import constants

from benchmarks import checkpoints
from quantshard.nn import quantized_weights
from tests.support import dispatching, formats, jobs, trainers, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint, prequantized
from tests.support.families.writing import released
from tests.support.merging import (
    copy_of,
    edit_json,
    edit_tensors,
    load,
    lora,
    merged,
    refusal,
    tensors_in,
    trained,
)
from tests.support.ranks import ranks, require, require_engine, scratch
from tests.support.updates import changed_keys, in_float32, scaled, share

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_blocks")]

RECORD, SAME = "base_record.json", ("--format", "same")
EXPERTS = {"quantize_experts": True}
LLAVA = {"auto": "LlavaForConditionalGeneration"}


@pytest.fixture(autouse=True)
def libraries():
    require("bitsandbytes>=0.49", "transformers>=4.57")


def values_of(model):
    """Each quantized weight as the model has it in 16 bits, by its key."""
    found = {}
    for weight in quantized_weights(model):
        values = weight.dequantize(torch.bfloat16, range(weight.decoder.shape[0]) if weight.is_stack else None)
        is_conv1d = getattr(weight.module, "source_cls", type).__name__ == "Conv1D"
        found[weight.key] = (values.T if is_conv1d else values).float().cpu().numpy()
    return found


def load_and_save(path, folder, settings, config):
    """Saves an adapter that changes nothing. Returns the values of the load."""
    model = jobs.load(path, **{"device_map": jobs.DEVICE, **settings})
    values = values_of(model)
    peft.get_peft_model(model, lora(**config)).save_pretrained(folder)
    return values


def saved(path, settings=None, patches=None, **config):
    values = ranks(world=1).run(load_and_save, path, folder := scratch(), settings or {}, config, patches=patches)[0]
    return folder, {key: torch.from_numpy(each) for key, each in values.items()}


def assert_has_values(out, values, base):
    """The merged model has these `values`, and the base's own for its other weights."""
    found, original = load(out).state_dict(), load(base).state_dict()
    assert values and values.keys() <= found.keys()
    assert not [key for key, each in found.items() if not each.float().equal(values.get(key, original[key].float()))]


@cases(
    "kind, settings, onto",
    fast=[("deep", {"double": True}, "nf4+double"), ("llama", {"bits": 8}, "int8")],
    slow=[
        ("odd", {"double": True, "quant_type": "fp4", "storage": "uint8"}, "fp4+double"),
        ("gpt2", {"double": True, "storage": "uint8"}, "nf4+double"),
        ("llava", LLAVA, "nf4"),
        ("tied", {}, "nf4"),
        ("llama", {"skip": ["lm_head", "down_proj"]}, None),
        ("llama", {"dtype": "float16"}, None),
        *((f"small_{each}", {"double": True}, "nf4+double+experts") for each in ("mixtral", "gpt_oss", "llama4_text")),
    ],
)
def test_the_base_gets_the_values_of_the_load(kind, settings, onto, capsys):
    has_experts, base = kind.startswith("small"), checkpoint(kind)
    require(*["transformers>=5"] * has_experts)
    adapter, values = saved(base, settings, EXPERTS if has_experts else None, targets=["q_proj", "c_attn"])
    assert any("experts" in key for key in values) == has_experts
    assert_has_values(out := merged(base, adapter), values, base)
    assert f"({len(values)} weights{', experts included' * has_experts}), as in training" in capsys.readouterr().out
    assert not changed_keys(base, merged(base, adapter, "--onto", "original"))
    assert "original values, as --onto asks" in capsys.readouterr().out

    Path(adapter, RECORD).unlink()
    assert not changed_keys(base, merged(base, adapter))
    assert "has no record of its base" in capsys.readouterr().out
    assert not (onto and changed_keys(out, merged(base, adapter, "--onto", onto)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind, settings", [("deep", {"double": True}), ("deep", {"bits": 8}), ("small_mixtral", {})])
def test_on_a_gpu_the_base_gets_the_values_of_the_load(kind, settings):
    adapter, values = saved(base := checkpoint(kind), settings, EXPERTS)
    assert_has_values(merged(base, adapter), values, base)
    if kind == "deep":
        test_the_same_format_is_a_bitsandbytes_checkpoint(kind, settings)


@pytest.mark.gpu
def test_on_a_gpu_large_layers_that_are_quantized_side_by_side_get_the_same_values(monkeypatch):
    """With blocks this large, a kernel on another stream than its input's would run too early."""
    monkeypatch.undo()
    checkpoints.write("0.7b", base := Path(scratch(), "base"))
    model = jobs.load(base, double=True, device_map=jobs.DEVICE)
    expected = {weight.key: weight.dequantize(torch.bfloat16).cpu() for weight in quantized_weights(model)}
    peft.get_peft_model(model, lora()).save_pretrained(adapter := scratch())
    written = tensors_in(merged(base, adapter, "--onto", "nf4+double"))
    assert not [key for key, each in expected.items() if not written[key].equal(each)]


def logits_and_values(path):
    model = jobs.load(path, bits=None, device_map=jobs.DEVICE)
    assert model(jobs.batch(0)["input_ids"]).logits.isfinite().all()
    return values_of(model)


@cases(
    "kind, settings",
    fast=[("deep", {"double": True})],
    slow=[("whole_blocks", {"bits": 8}), ("gpt2", {"storage": "uint8"}), ("whole_blocks", {"skip": ["down_proj"]})],
)
def test_the_same_format_is_a_bitsandbytes_checkpoint(kind, settings):
    adapter, values = saved(base := checkpoint(kind), settings, targets=["q_proj", "up_proj", "c_attn"])
    opened = ranks("stock", world=1).run(logits_and_values, str(merged(base, adapter, *SAME)))[0]
    assert opened.keys() == values.keys()
    assert all(torch.from_numpy(each).equal(values[key]) for key, each in opened.items())

    other = scaled(trained(base, lora(["q_proj", "up_proj", "c_attn"])), 0.02)
    onto = "--onto", "int8" if "bits" in settings else "nf4+double"
    before, exact = (tensors_in(merged(base, scaled(other, each), *onto, "--dtype", "float32")) for each in (0, 1))
    written = in_float32(merged(base, other, *onto, *SAME), other, 0)
    assert share(before, exact, written).kept == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["small_mixtral", "small_llama4_text"])
def test_experts_that_transformers_cannot_open_quantized_stay_in_16_bits(kind, capsys):
    require("transformers>=5")
    adapter, values = saved(base := checkpoint(kind), {}, EXPERTS)
    out = merged(base, adapter, *SAME)
    assert "The experts are in 16 bits" in capsys.readouterr().out
    model, key = load(out), next(key for key in values if key.endswith("experts.down_proj"))
    is_apart = kind == "small_llama4_text"
    expert = (
        model.get_parameter(key.replace("down_proj", "3.down_proj.weight")).T
        if is_apart
        else model.get_parameter(key)[3]
    )
    assert expert.float().cpu().equal(values[key][3])


def save_under_zero3(path, folder):
    with zero3.configured():
        model = jobs.load(path)
        assert all(hasattr(parameter, "ds_id") for parameter in model.parameters())
        peft.get_peft_model(model, lora()).save_pretrained(folder)


@pytest.mark.slow
def test_eetq_that_was_quantized_while_loading():
    require_engine("zero3")
    base = formats.published("eetq")
    ranks().run(save_under_zero3, base, adapter := scratch())
    expected = {key: each.bfloat16() for key, each in tensors_in(f"{base}/twin").items()}
    out = merged(base, adapter, *SAME)
    for decoded in (merged(base, adapter), merged(out, adapter, "--allow-other-base")):
        assert all(each.equal(expected[key]) for key, each in tensors_in(decoded).items())
    assert "model.layers.0.mlp.up_proj.weight_scales" in tensors_in(out)


def save_under(engine, path, folder, settings, stacks):
    def build():
        return jobs.add_lora(jobs.load(path, **settings), target_modules=["q_proj"], target_parameters=stacks)

    with contextlib.ExitStack() as stack:
        dispatching.Job(
            stack, engine, build, **{"dtype": "bfloat16"} if engine == "zero3" else {}
        ).model.save_pretrained(folder)


@cases(
    "engine, kind",
    fast=[("zero3", "small_mixtral")],
    slow=[("fsdp2", "small_mixtral"), ("fsdp1", "llama"), ("zero3", "awq"), ("fsdp2", "DeepSeek-V4")],
)
def test_a_sharded_job_writes_a_record_that_merge_follows(engine, kind, capsys):
    require_engine(engine)
    require("transformers>=5", "peft>=0.22")
    is_stored, stacks = kind in ("awq", "DeepSeek-V4"), ["experts.down_proj"] if kind == "small_mixtral" else None
    base = checkpoint(kind) if not is_stored else formats.published(kind) if kind == "awq" else released(kind)
    stacks = ["experts.down_proj"] if kind == "DeepSeek-V4" else stacks
    ranks().run(save_under, engine, base, adapter := scratch(), {"double": True}, stacks, patches=EXPERTS)
    assert tensors_in(merged(base, adapter))
    records = [adapter] if is_stored else [adapter, saved(base, {"double": True}, EXPERTS)[0]]
    first, *others = (json.loads(Path(each, RECORD).read_text()) | {"adapter_crc32": 0} for each in records)
    assert first["fingerprint"] and bool(first["stored_format"]) == is_stored
    assert all(each == first for each in others)


def prepare_upload(path, folder):
    """The upload itself fails, in offline mode."""
    model = peft.get_peft_model(jobs.load(path, bits=None), lora())
    model.save_pretrained(f"{folder}/checkpoint-1")
    trainer = tf.Trainer(model, tf.TrainingArguments(folder, report_to=[]))
    trainer.hub_model_id, trainer.push_in_progress = "nobody/nothing", None  # As after creating the repository.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        trainer._push_from_checkpoint(f"{folder}/checkpoint-1")
        assert "offline" in str(trainer.push_in_progress.jobs[0].exception()).lower()


@pytest.mark.slow
def test_trainer_uploads_the_record_with_a_checkpoints_adapter():
    require("transformers>=5")
    ranks(world=1).run(prepare_upload, checkpoint(), folder := scratch())
    assert "has other values" in refusal(checkpoint("reseeded"), folder)


def test_experts_that_were_layers_in_training_are_quantized_one_by_one():
    """transformers 4 names them so."""
    require("transformers>=5")
    import bitsandbytes as bnb

    adapter, _ = saved(base := checkpoint("small_mixtral"), {"double": True})
    record, key = json.loads(Path(adapter, RECORD).read_text()), "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    edit_json(Path(adapter, RECORD), quantization=record["quantization"] | {"weights": [key]})
    out = merged(base, adapter)
    assert changed_keys(base, out) == {key}
    codes, state = bnb.functional.quantize_4bit(
        tensors_in(base)[key].to(jobs.DEVICE), compress_statistics=True, quant_type="nf4"
    )
    assert tensors_in(out)[key].equal(bnb.functional.dequantize_4bit(codes, state).cpu())


@pytest.fixture(scope="module")
def on_nf4():
    require("bitsandbytes>=0.49", "transformers>=4.57")
    return saved(checkpoint())[0]


def test_another_model_of_the_same_shapes_is_refused(on_nf4):
    message = refusal(checkpoint("reseeded"), on_nf4)
    assert "is not the model that the adapter was trained on" in message and "--allow-other-base" in message
    assert tensors_in(merged(checkpoint("reseeded"), on_nf4, "--allow-other-base"))


def test_a_fine_tune_of_the_base_is_refused(on_nf4):
    sibling = merged(checkpoint(), scaled(trained(checkpoint(), lora(["v_proj"], layers_to_transform=[1])), 0.1))
    assert "layers.1.self_attn.v_proj.weight has other values" in refusal(sibling, on_nf4)


def edit_and_save(engine, path, folder, edits, is_late, saves_embeddings):
    def edit(model):
        weight = model.get_input_embeddings().weight
        with jobs.gathered([weight], modifier_rank=0):
            weight.data[-1] += edits  # The last rank has this row.

    args = trainers.arguments(engine, folder, max_steps=1)
    model = peft.prepare_model_for_kbit_training(jobs.load(path, storage="uint8"), use_gradient_checkpointing=False)
    if not is_late:
        edit(model)
    model = jobs.add_lora(model)
    if is_late:
        edit(model)
    (trainer := trainers.trainer(model, args)).train()
    trainers.assert_engine(trainer, engine)
    model.save_pretrained(folder, save_embedding_layers=saves_embeddings)


@cases(
    "engine,edits,is_late,saves_embeddings",
    fast=[("zero3", 1, True, False), (None, 1, False, False), ("fsdp2", 0, True, False)],
    slow=[("fsdp2", 1, True, False), (None, 1, True, False), ("zero3", 0, False, False), ("zero3", 1, False, True)],
)
def test_a_base_that_the_script_has_edited_is_refused(engine, edits, is_late, saves_embeddings):
    require_engine(engine)
    ranks(world=2 if engine else 1).run(
        edit_and_save, engine, checkpoint(), folder := scratch(), edits, is_late, saves_embeddings
    )
    if edits and not saves_embeddings:
        assert "changed model.embed_tokens.weight after the load" in refusal(checkpoint(), folder)
        merged(checkpoint(), folder, "--allow-other-base")
    else:
        merged(checkpoint(), folder)


def test_a_copy_is_not_refused(on_nf4):
    load(checkpoint(), dtype=torch.float32).save_pretrained(in_float32_files := scratch(), max_shard_size="100KB")
    expected = merged(checkpoint(), on_nf4)
    for base in (copy_of(checkpoint()), in_float32_files, checkpoint(layout="bin")):
        assert not changed_keys(expected, merged(base, on_nf4, "--dtype", "bfloat16"))


def test_a_copy_with_newer_keys_is_told_from_another_model():
    require("transformers>=5")
    adapter, _ = saved(base := checkpoint("llava"), {"bits": None, **LLAVA})
    renamed = copy_of(base)
    edit_tensors(renamed, lambda tensors: dict(load(base).state_dict()), "model.safetensors")
    assert tensors_in(renamed).keys().isdisjoint(tensors_in(base))
    assert tensors_in(merged(renamed, adapter))
    edit_tensors(renamed, lambda tensors: {key: each * 2 for key, each in tensors.items()}, "model.safetensors")
    assert "has other values" in refusal(renamed, adapter)


def test_the_original_of_a_stored_checkpoint_must_be_asked_for():
    adapter, _ = saved(prequantized(), {"bits": None})
    assert tensors_in(merged(prequantized(), adapter))
    assert "pass --onto original" in refusal(checkpoint(), adapter)
    assert not changed_keys(checkpoint(), merged(checkpoint(), adapter, "--onto", "original"))
    assert "has other values" in refusal(checkpoint("reseeded"), adapter, options=["--onto", "original"])
    assert "needs a 16-bit base" in refusal(prequantized(), adapter, options=["--onto", "nf4"])


def test_a_quantized_result_is_not_taken_for_the_base(on_nf4):
    """Its quantized tensors cannot be compared with the 16-bit ones, and here they have the adapter already."""
    assert "is in 4-bit bitsandbytes" in refusal(merged(checkpoint(), on_nf4, *SAME), on_nf4)


def test_an_edited_adapter_still_knows_its_base(capsys):
    adapter, _ = saved(checkpoint(), {"bits": None})
    edit_tensors(adapter, lambda tensors: {key: each.half() for key, each in tensors.items()})
    assert "has other values" in refusal(checkpoint("reseeded"), adapter)
    merged(checkpoint(), adapter)
    assert "has changed since its base was recorded" in capsys.readouterr().out


def save_unusually(path, folder, how):
    model = jobs.load(path, device_map=jobs.DEVICE, skip=["down_proj"] if how == "head" else None)
    values = values_of(model)
    part = {"inner": lambda: model.model, "dequantized": model.dequantize}.get(how, lambda: model)()
    peft.get_peft_model(part, lora(["lm_head" if how == "head" else "q_proj"])).save_pretrained(folder)
    return values


@pytest.mark.parametrize("how", ["inner", "dequantized", "head"])
def test_an_adapter_on_a_part_a_dequantized_model_or_a_quantized_head(how):
    values = ranks(world=1).run(save_unusually, base := checkpoint("whole_blocks"), adapter := scratch(), how)[0]
    assert_has_values(merged(base, adapter), {key: torch.from_numpy(each) for key, each in values.items()}, base)


def train_pissa(path, folder):
    """As peft's example has it."""
    model = peft.get_peft_model(jobs.load(path, bits=None, dtype="float32"), lora(init_lora_weights="pissa"))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(f"{folder}/start")
    model.unload().save_pretrained(f"{folder}/residual")
    model = peft.PeftModel.from_pretrained(jobs.load(f"{folder}/residual"), f"{folder}/start", is_trainable=True)
    model.save_pretrained(f"{folder}/lora", path_initial_model_for_weight_conversion=f"{folder}/start")


def test_a_converted_pissa_adapter_belongs_to_the_original():
    ranks(world=1).run(train_pissa, checkpoint(), folder := scratch())
    torch.testing.assert_close(tensors_in(merged(checkpoint(), f"{folder}/lora")), tensors_in(checkpoint()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5-FP8", "Llama-4-FP8"])
def test_the_same_format_lists_what_a_text_model_has_left_out(name):
    adapter, values = saved(base := f"{released(name)}/twin", task_type="CAUSAL_LM", targets=["o_proj"])
    layers = [each for each in load(merged(base, adapter, *SAME)).modules() if type(each).__name__ == "Linear4bit"]
    assert len(layers) == len(values) and all(each.weight.quant_state for each in layers)


def loads(path):
    return bool(jobs.load(path, bits=None))


def test_odd_tensors_in_a_bin_file_do_not_stop_a_load():
    tensors = torch.load(file := Path(base := copy_of(checkpoint(layout="bin")), "pytorch_model.bin"))
    odd = {
        "model.norm.weight": torch.ones(64, 2)[:, 0],
        "wide": torch.ones(1).expand(99),
        "sparse": torch.eye(3).to_sparse(),
    }
    torch.save(tensors | odd, file)
    assert ranks(world=1).run(loads, str(base)) == [True]


def test_another_quantization_of_the_base_is_refused():
    adapter, _ = saved(checkpoint("biased"))
    assert "is in AWQ" in refusal(formats.published("awq"), adapter)


def test_a_record_that_an_unpatched_save_has_left_behind_is_not_trusted(on_nf4):
    adapter = copy_of(trained(checkpoint(), lora()))
    Path(adapter, RECORD).write_bytes(Path(on_nf4, RECORD).read_bytes())
    assert "saved again without quantshard" in refusal(checkpoint(), adapter)
    assert tensors_in(merged(checkpoint(), adapter, "--onto", "original"))


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"version": 2}, "has version 2"),
        ({"fingerprint": {"key": 1}}, "its fingerprint is not valid"),
        ({"quantization": {"config": {}}}, "its quantization is not valid"),
        (
            {"quantization": {"config": {"load_in_4bit": True, "blocksize": 64.0}, "dtype": "float16", "weights": []}},
            "64.0",
        ),
        ({"quantization": {"config": {"quant_method": "hqq"}, "dtype": "float16", "weights": []}}, "to hqq while"),
    ],
)
def test_a_record_that_cannot_be_followed_is_refused(on_nf4, fields, message):
    edit_json(Path(adapter := copy_of(on_nf4), RECORD), **fields)
    assert message in refusal(checkpoint(), adapter)


@pytest.mark.parametrize("onto", ["nf5", "int8+double", "original+experts", ""])
def test_an_unknown_value_of_onto_is_refused(onto, on_nf4, capsys):
    with pytest.raises(SystemExit):
        merged(checkpoint(), on_nf4, "--onto", onto)
    assert "expected original, nf4" in capsys.readouterr().err


def test_a_head_gets_the_names_of_its_labels(capsys):
    labels = {0: "böse", 1: "neutral", 2: "gut"}
    settings = {"auto": "AutoModelForSequenceClassification", "id2label": labels}
    adapter, _ = saved(checkpoint(), settings, task_type="SEQ_CLS")
    for options in ((), SAME):
        model = load(merged(checkpoint(), adapter, *options))
        assert model.config.id2label == labels and model.config.label2id["gut"] == 2
    assert "LABEL_0" not in capsys.readouterr().out
