"""Decides which tied weights, such as an embedding and a head, are still one tensor after training."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping

import transformers

from quantshard.cli.inputs import model_config
from quantshard.cli.merge import edits, lazy
from quantshard.cli.merge.adapter_config import AdapterConfig
from quantshard.cli.merge.target import Adapted
from quantshard.errors import CommandError

Groups = list[list[str]]
"""Keys that were tied in the base. Those in one group still share their values."""


def groups_of(model: Adapted, config: AdapterConfig, base: Mapping[str, lazy.Value], keys: list[str]) -> Groups:
    """A LoRA acts on its own layer alone, and peft copies each module that it saves. Both untie a weight."""
    if len(keys) == 1:
        return [keys]
    copies = [key for key in keys if key in model.saved and config.saves_module_of(key)]
    if copies and config.get("ensure_weight_tying"):
        return [keys]
    stored = [key for key in keys if key in base]  # transformers unties what differs in the checkpoint.
    differing = [key for key in stored[1:] if not lazy.equal(base[stored[0]], base[key])]
    with_lora = [key for key in keys if key in model.edits.by_key and key not in model.edits.tokens]
    if not (copies or differing) and share_one_lora(model, keys):
        return [keys]
    apart = {_place_of(model, key) for key in (*copies, *differing, *with_lora)}
    groups = defaultdict[Hashable, list[str]](list)
    for key in keys:
        groups[place if (place := _place_of(model, key)) in apart else None].append(key)
    return list(groups.values())


def share_one_lora(model: Adapted, keys: list[str]) -> bool:
    """Whether these are an embedding and a head to which `ensure_weight_tying` gave the same factors."""
    changes = [model.edits.by_key.get(key, []) for key in keys]
    return len(keys) == 2 and all(changes) and edits.are_transposes(*changes)


def _place_of(model: Adapted, key: str) -> Hashable:
    """peft replaces a module in its parent. If the parent has several paths, they all lead to the new module."""
    path = key.rpartition(".")[0]
    parent, _, name = path.rpartition(".")
    return id(model.names.model.get_submodule(parent)), name


def untie(model: Adapted, untied: list[Groups]) -> None:
    """Change the config's fields, so that transformers loads each group as a tensor of its own."""
    config = model.names.model.config
    # The T5 family also reads the flag as whether to scale its outputs, so there it must stay.
    if not (config.is_encoder_decoder and hasattr(config, "d_kv")):
        for fields in model_config.holders(model.fields):
            fields["tie_word_embeddings"] = False
    rebuilt = model.rebuild(model.fields)
    # Whatever the flag says, transformers 5 keeps the tensors that it ties apart if they differ in the checkpoint.
    kept_apart = getattr(rebuilt.model, "all_tied_weights_keys", {})
    for groups in untied:
        pairs = (itertools.product(*two) for two in itertools.combinations(groups, 2))
        for one, other in itertools.chain.from_iterable(pairs):
            if rebuilt.empty[one] is rebuilt.empty[other] and not (one in kept_apart or other in kept_apart):
                newer = "Merge and serve with transformers 5, or serve"
                raise CommandError(
                    f"training made {other} differ from {one}, but {type(rebuilt.model).__name__} cannot load them "
                    f"untied. {newer if transformers.__version__.startswith('4.') else 'Serve'} the adapter unmerged."
                )
