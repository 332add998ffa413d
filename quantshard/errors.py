"""The errors that patched libraries can raise."""


class RankError(RuntimeError):
    """A step that needs every rank failed on one, or the ranks disagree. The message names the rank."""


class UnsupportedSetupError(ValueError):
    """This set-up would give wrong numbers or lose data. The message names the way out."""
