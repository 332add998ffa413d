"""Real checkpoints from the hub, on two ZeRO-3 ranks."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers as tf

from tests.support import jobs, zero3
from tests.support.ranks import UNFUSED, ranks, require

pytestmark = pytest.mark.slow
pytest.importorskip("deepspeed")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def loss_curve(sharded, steps=30):
    tokens = tf.AutoTokenizer.from_pretrained(SMOLLM)(topics["with"], return_tensors="pt")["input_ids"]
    batches = tokens[0, :48].view(3, 1, 16).to(jobs.DEVICE)

    def build():
        # The model and the engine are bf16; the 4-bit products are float32, as CPUs emulate bf16 slowly.
        return jobs.add_lora(jobs.load(SMOLLM, compute_dtype=torch.float32), init_lora_weights=True)

    def adamw(parameters, lr=None):
        return torch.optim.AdamW(parameters, lr=1e-3)

    if sharded:
        with zero3.configured(stage3_prefetch_bucket_size=2**22, stage3_max_live_parameters=2**23) as config:
            model = optimizer = zero3.initialize(build(), config, adamw)
    else:
        model = build()
        optimizer = adamw(jobs.trainable(model))
    losses = []
    for step in range(steps):
        loss = model(input_ids=batches[step % 3], labels=batches[step % 3], use_cache=False).loss
        model.backward(loss) if sharded else loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_smollm2_follows_the_one_process_curve():
    losses = ranks().run(loss_curve, sharded=True, seconds=900)[0]
    expected = ranks("stock", 1).run(loss_curve, sharded=False, seconds=900)[0]
    print("largest difference:", max(abs(a - b) for a, b in zip(losses, expected, strict=True)), losses[::5])
    assert losses == pytest.approx(expected, abs=0.1)
    assert losses[-1] < losses[2] - 1
    assert ranks().run(loss_curve, sharded=True, steps=1, patches=UNFUSED, seconds=900)[0] == expected[:1]


def step_on_an_image():
    from PIL import Image

    def build():
        model = jobs.load(SMOLVLM, auto="AutoModelForImageTextToText", dtype="float32")
        return jobs.add_lora(model, "float32", target_modules=r".*text_model.*[qv]_proj", init_lora_weights=True)

    image = Image.effect_mandelbrot((512, 512), (-2, -1.5, 1, 1.5), 50)
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(512, 512) / 127.5 - 1
    ids = tf.AutoTokenizer.from_pretrained(SMOLVLM)("<image>" * 64 + "The Mandelbrot set.", return_tensors="pt")
    ids = ids["input_ids"].to(jobs.DEVICE)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids == ids[0, 1], -100), "use_cache": False}
    inputs["pixel_values"] = pixels.expand(1, 1, 3, 512, 512).to(jobs.DEVICE)
    with torch.no_grad():
        expected = build()(**inputs).loss.item()
    with zero3.configured(dtype="float32") as config:
        engine = zero3.initialize(build(), config)
    loss = engine(**inputs).loss
    engine.backward(loss)
    engine.step()
    with torch.no_grad():
        return expected, loss.item(), engine(**inputs).loss.item()


def test_smolvlm_trains_a_step_on_an_image():
    for expected, before, after in ranks().run(step_on_an_image, seconds=900):
        assert before == expected
        assert after < before


def losses_in_eetq_and_in_16_bits():
    ids = tf.AutoTokenizer.from_pretrained(SMOLLM)("The capital of France is Paris.", return_tensors="pt")["input_ids"]
    inputs = {"input_ids": ids.to(jobs.DEVICE), "labels": ids.to(jobs.DEVICE)}
    expected = jobs.load(SMOLLM, bits=None, dtype="float32").to(jobs.DEVICE)(**inputs).loss.item()
    with zero3.configured(dtype="float32") as config:
        model = jobs.load(SMOLLM, bits=None, dtype="float32", quantization_config=tf.EetqConfig())
        engine = zero3.initialize(jobs.add_lora(model, "float32", init_lora_weights=True), config)
    return engine(**inputs).loss.item(), expected


def test_smollm_in_eetq_has_nearly_its_16_bit_loss():
    require("transformers>=5")
    for loss, expected in ranks().run(losses_in_eetq_and_in_16_bits, seconds=900):
        assert 0 < abs(loss - expected) < 0.1


def loads_alike(name, auto):
    expected = jobs.bits_of(jobs.load(name, auto=auto, double=True))
    with zero3.configured():
        model = jobs.load(name, auto=auto, double=True)
    return all(hasattr(parameter, "ds_id") for parameter in model.parameters()) and jobs.bits_of(model) == expected


@pytest.mark.parametrize(
    ("name", "auto"),
    [("openai-community/gpt2", "AutoModelForCausalLM"), ("google/flan-t5-small", "AutoModelForSeq2SeqLM")],
)
def test_conv1d_and_encoder_decoder_checkpoints(name, auto):
    assert ranks().run(loads_alike, name, auto, seconds=900) == [True] * 2
