"""The errors that quantshard and the patched libraries can raise."""


class IncompatiblePatchError(RuntimeError):
    """A patch that was asked for by name cannot be applied."""


class RankError(RuntimeError):
    """A step that needs every rank failed on one, or the ranks disagree. The message names the rank."""


class UnsupportedSetupError(ValueError):
    """This set-up would give wrong numbers or lose data. The message says what to do instead."""


class CommandError(Exception):
    """`plan` or `merge` cannot use its input. The message is one line for the user."""
