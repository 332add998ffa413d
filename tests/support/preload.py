"""Imports the libraries once, in the fork server, so that each CPU rank starts with them loaded."""

import gc
import importlib
import importlib.util
import os

from tests.support.worker import ENVIRONMENT

os.environ.update(ENVIRONMENT, CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")

torch = importlib.import_module("torch")
for name in ("bitsandbytes", "deepspeed", "tests.support.trainers", "transformers.models.llama.modeling_llama"):
    if importlib.util.find_spec(name):
        importlib.import_module(name)
gc.freeze()  # Or each rank's first collection walks, and so copies, all of this.
