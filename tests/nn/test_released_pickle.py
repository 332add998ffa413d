"""A model with quantized experts and their adapter, as release 17bc2bb pickled it, still opens and runs."""

import pytest
import torch

from tests.support.ranks import ROOT, require


def test_it_gives_the_loss_that_it_gave_then():
    require("transformers>=5.27", "torch>=2.13", "bitsandbytes")
    model, ids = torch.load(ROOT / "tests/released/17bc2bb/experts.pt", weights_only=False), torch.arange(1, 17)[None]
    (loss := model(input_ids=ids, labels=ids).loss).backward()
    assert loss.item() == pytest.approx(4.951535, abs=1e-4)
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)
