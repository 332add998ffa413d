import pytest

from quantshard.cli.merge import lazy
from tests.support.ranks import require


@pytest.fixture
def small_blocks(monkeypatch):
    """Gives each tensor of a tiny model several blocks."""
    require("peft>=0.18")
    monkeypatch.setattr(lazy, "BLOCK_VALUES", 4000)
    monkeypatch.setattr(lazy, "GPU_BLOCK_VALUES", 4000)
