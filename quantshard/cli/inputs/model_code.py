"""Finds the Python files of a model that has code of its own, without running them."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from quantshard.cli.inputs.model_folder import ModelFolder, objects_in
from quantshard.errors import CommandError


def named_classes(config: dict[str, Any]) -> Iterator[str]:
    """The classes that a model's, tokenizer's or processor's config names, as `module.Class`.

    A class in another repository is `owner/name--module.Class`.
    """
    for fields in objects_in(config):
        classes = fields.get("auto_map") or []
        for entry in (*(classes.values() if isinstance(classes, dict) else [classes]), fields.get("impl")):
            # A tokenizer has a slow and a fast class, and either may be null. A pipeline has an `impl`.
            yield from (each for each in (entry if isinstance(entry, list) else [entry]) if isinstance(each, str))


def files_of(folder: ModelFolder, classes: Iterable[str]) -> list[str]:
    """The folder's files that define these classes, and those that they import."""
    from transformers.dynamic_module_utils import get_relative_imports

    seen = set[str]()
    wanted = {f"{each.rpartition('.')[0]}.py" for each in classes if "--" not in each}
    while new := wanted - seen:
        seen |= new
        folder.fetch(sorted(new))
        for name in filter(folder.has, new):
            try:
                modules = get_relative_imports(folder.file(name))
            except UnicodeDecodeError as error:
                raise CommandError(f"{folder.file(name)} is not UTF-8, so transformers cannot import it") from error
            wanted |= {str(PurePosixPath(name).parent / f"{module}.py") for module in modules}
    return sorted(filter(folder.has, seen))
