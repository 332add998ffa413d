"""The errors that quantshard and the patched libraries can raise."""


class IncompatiblePatchError(RuntimeError):
    """A patch that was asked for by name cannot be applied."""


class RankError(RuntimeError):
    """A step that needs every rank failed on one, or the ranks disagree. The message names the rank."""


class UnsupportedSetupError(ValueError):
    """This set-up would give wrong numbers or lose data. The message says what to do instead."""


class CommandError(Exception):
    """`plan` or `merge` cannot use its input. The message is one line for the user."""


def one_line(error: Exception) -> str:
    """A library's error as one short line for the user."""
    text = " ".join(str(error).split()) or type(error).__name__
    if "trust_remote_code" in text:
        return "it has code of its own; pass --trust-remote-code to run that code"
    return text if len(text) <= 200 else text[:200].rpartition(" ")[0] + " ..."
