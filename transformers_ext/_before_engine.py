"""Two forward hooks that pickles from release 0.1.0 refer to. Those models are unsharded, so the hooks do nothing."""


def _gather_for_forward(*args: object) -> None: ...


_before_loading = _gather_for_forward
