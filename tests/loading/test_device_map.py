"""Where a quantized model goes under an engine, and which device maps are refused."""

import warnings

import pytest
import transformers as tf
from parameterized import parameterized

from tests.support import fsdp, jobs, zero3
from tests.support.checkpoints import checkpoint, prequantized
from tests.support.checks import only_rank0_warns
from tests.support.ranks import ranks, require

pytest.importorskip("deepspeed")


def load(path, engine, **options):
    with zero3.configured() if engine == "zero3" else warnings.catch_warnings(), pytest.warns() as caught:
        if engine == "fsdp":
            fsdp.configure(1)
        warnings.warn("so that there is one", stacklevel=1)
        for _ in range(2):
            model = jobs.load(path, **options)
    sharded = all(hasattr(p, "ds_id") or "<share" in repr(p) for p in model.parameters())
    return sharded, sum("own device" in str(warning.message) for warning in caught)


@parameterized.expand(["zero3", "fsdp"])
def test_auto_means_this_ranks_device_with_one_warning(engine):
    assert ranks().run(load, checkpoint(), engine, device_map="auto") == [(True, 1)] * 2


def test_a_prequantized_checkpoint_takes_a_device_map_too():
    assert ranks().run(load, prequantized(), "zero3", bits=None, device_map=jobs.DEVICE) == [(True, 0)] * 2


@parameterized.expand(["zero3", "fsdp"])
def test_a_map_over_several_devices_is_refused(engine):
    for error in ranks().errors(load, checkpoint(), engine, device_map={"model": jobs.DEVICE, "lm_head": "disk"}):
        assert "each rank loads onto its own device" in error


def test_a_float_model_is_refused_as_before():
    for error in ranks().errors(load, checkpoint(), "zero3", bits=None, device_map=jobs.DEVICE):
        assert "Zero-3 is not compatible" in error


def default_map(config_name):
    config = tf.EetqConfig() if config_name == "eetq" else tf.AwqConfig.__new__(tf.AwqConfig)
    quantizer = tf.quantizers.auto.AUTO_QUANTIZER_MAPPING[config_name](config)
    with zero3.configured():
        under_zero3 = quantizer.update_device_map(None)
    return under_zero3, quantizer.update_device_map(None)


@parameterized.expand(["awq", "eetq"])
def test_other_quantizers_get_the_default_device(name):
    assert ranks().run(default_map, name) == [({"": 0 if jobs.DEVICE == "cuda" else "cpu"}, None)] * 2


def load_with_another_quantizer(path):
    from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin

    @register_quantization_config("identity")
    class IdentityConfig(QuantizationConfigMixin):
        def __init__(self):
            self.quant_method = "identity"

    @register_quantizer("identity")
    class IdentityQuantizer(HfQuantizer):
        is_trainable = True

        def is_serializable(self):
            return True

    with zero3.configured(), only_rank0_warns("identity weights are not sharded"):
        model = jobs.load(path, bits=None, quantization_config=IdentityConfig())
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def test_an_unsupported_quantizer_gives_a_warning():
    require("transformers>=5")
    assert ranks().run(load_with_another_quantizer, checkpoint()) == [False] * 2
