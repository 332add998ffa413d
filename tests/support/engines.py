"""One way to hand a model to any engine, on a rank."""

import contextlib

from tests.support import fsdp, zero3


@contextlib.contextmanager
def under(engine, dtype="float32", **settings):
    """Configures an engine, and yields a function that wraps a model and returns (wrapped model, backward).

    `dtype` is that of ZeRO-3's config.
    """
    if engine == "zero3":
        with zero3.configured(dtype=dtype, **settings) as config:
            yield lambda model: ((taken := zero3.initialize(model, config)), taken.backward)
    else:
        accelerator = fsdp.accelerator(int(engine[-1]), **settings)
        yield lambda model: (fsdp.prepare(accelerator, model)[0], accelerator.backward)
