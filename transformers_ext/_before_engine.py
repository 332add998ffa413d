"""Models that release 0.1.0 pickled whole name these two hooks. Such a model holds no share, so they do nothing."""


def _gather_for_forward(*args: object) -> None: ...


_before_loading = _gather_for_forward
