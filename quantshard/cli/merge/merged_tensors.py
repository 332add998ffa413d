"""Applies an adapter's updates to the base's tensors, lazily. It also handles weights that were resized or untied."""

import itertools
from collections import defaultdict

import torch
import transformers

from quantshard.architectures import is_kept_in_float32
from quantshard.cli.inputs import model_config
from quantshard.cli.merge import base_tensors, dequantize, lazy, trained_model, weight_updates
from quantshard.cli.merge.outputs import Weight
from quantshard.errors import CommandError


class MergedTensors:
    """The merged value of each of the model's parameters, given the `groups` of the base's 16-bit tensors."""

    def __init__(
        self, trained: trained_model.TrainedModel, groups: list[base_tensors.TensorGroup], dtype: torch.dtype
    ) -> None:
        self._trained, self._model, self._empty = trained, trained.key_map.model, trained.key_map.empty
        self._groups = groups
        self._base = {key: tensor for group in self._groups for key, tensor in group.parameters.items()}
        self._in_float16 = dtype == torch.float16
        self._changed: base_tensors.Tensors = {}
        self._tied_to: base_tensors.Tensors = {}
        """The base's tensor for each changed key, even if the base has it only under a tied key."""
        self._check_base()
        aliases = defaultdict(list)  # Each parameter's keys. It has several if it is tied.
        for key, parameter in self._empty.items():
            aliases[id(parameter)].append(key)
        untied, missing = [], []
        for keys in aliases.values():
            if any(key in trained.saved or key in trained.updates.by_key or self._is_resized(key) for key in keys):
                untied += self._merge_tied(keys)
            elif self._base.keys().isdisjoint(keys) and isinstance(self._empty[keys[0]], torch.nn.Parameter):
                missing.append(keys[0])
        if untied:
            self._untie_in_config(untied)
            known = self._base | self._changed
            for keys in aliases.values():  # The config's flag unties all weights, so every key needs its own tensor.
                if source := next(filter(known.__contains__, keys), None):
                    self._changed |= {key: known[source] for key in keys if key not in known}
        self._refuse_missing(missing)

    def weights(self, casts_all: bool) -> dict[str, Weight]:
        """The tensors to write, by the output's keys. An unchanged one keeps its stored dtype, unless `casts_all`."""
        new_keys = sorted(self._changed.keys() - self._base.keys())
        result, seeds = {}, dict[int, str]()
        for group in [*self._groups, *(base_tensors.single(key, key, self._changed[key]) for key in new_keys)]:
            if not group.parameters and self._trained.has_new_head:  # Such as the old head.
                continue
            is_changed = not self._changed.keys().isdisjoint(group.parameters)
            merged = {key: self._changed.get(key, tensor) for key, tensor in group.parameters.items()}
            dtype = self._dtype(next(iter(merged))) if merged and (is_changed or casts_all) else None
            is_buffer = any(not isinstance(self._empty[key], torch.nn.Parameter) for key in merged)
            changed = group.to_stored(merged) if is_changed else {}
            for key, stored in group.stored.items():
                after = changed.get(key)
                before = self._tied_to.get(key) if after is stored else stored
                if after is not None and before is not None and tuple(before.shape) != tuple(after.shape):
                    before = None
                seed = key if after is None else seeds.setdefault(id(after), key)
                result[key] = Weight(before, after, dtype or stored.dtype, seed, is_buffer)
        return result

    def _dtype(self, key: str) -> torch.dtype:
        """The dtype in which transformers would load this parameter."""
        is_kept = is_kept_in_float32(self._model, key, self._in_float16)
        return torch.float32 if is_kept and self._empty[key].is_floating_point() else self._empty[key].dtype

    def _is_resized(self, key: str) -> bool:
        return self._empty[key].shape != self._trained.base_shapes[key]

    def _check_base(self) -> None:
        """Refuse tensors that are still quantized, or whose shapes contradict the base's config."""
        unknown = {key: each for group in self._groups if not group.parameters for key, each in group.stored.items()}
        dequantize.refuse_leftovers(self._trained.key_map, self._base, unknown)
        for key, tensor in self._base.items():
            if key not in self._trained.saved and tuple(tensor.shape) != (shape := self._trained.base_shapes[key]):
                raise CommandError(
                    f"the base's {key} has shape {tuple(tensor.shape)}, but its config says {tuple(shape)}"
                )

    def _refuse_missing(self, keys: list[str]) -> None:
        """Refuse parameters that neither checkpoint has, unless the model computes them, like some position tables."""
        computed = getattr(self._model, "_keys_to_ignore_on_save", None) or ()
        if missing := [key for key in keys if key not in computed]:
            more = f" (and {len(missing) - 1} more)" if missing[1:] else ""
            raise CommandError(
                f"the base has no {missing[0]}{more}, so the merged {type(self._model).__name__} would have random "
                "weights. Check the architectures in the base's config, or save those layers with modules_to_save."
            )

    def _merge_tied(self, tied: list[str]) -> list[tuple[str, str]]:
        """Merge the parameter that has these keys in the base. Returns the pairs of keys that training has untied."""
        subsets = self._still_tied(tied)
        for keys in subsets:
            tensor = self._before_updates(keys, tied)
            # peft would add a shared LoRA twice, which is not the model that was trained.
            for key in keys[:1] if self._share_one_lora(keys) else keys:
                for update in self._trained.updates.by_key.get(key, ()):
                    tensor = update(tensor, self._dtype(key))
            written = keys if len(subsets) > 1 else [key for key in keys if key in self._base] or keys[:1]
            self._changed |= dict.fromkeys(written, tensor)
            self._tied_to |= {key: self._base[each] for key in written for each in tied if each in self._base}
        return [pair for two in itertools.combinations(subsets, 2) for pair in itertools.product(*two)]

    def _before_updates(self, keys: list[str], tied: list[str]) -> lazy.AnyTensor:
        """The value that the `keys` share before any LoRA: the adapter's full copy, or else the base's tensor."""
        trained, wanted = self._trained, self._empty[keys[0]]
        saved = [trained.saved[key] for key in keys if key in trained.saved]
        saved += [trained.originals[key] for key in tied if key in trained.originals]
        if self._is_resized(keys[0]):  # peft saves the frozen weight under only one of its tied keys.
            is_copy = trained.adapter_config.may_be_trained_copy
            saved += [trained.saved[key] for key in tied if key in trained.saved and not is_copy(key)]
        if saved:
            return saved[0]
        if (key := next((each for each in (*keys, *tied) if each in self._base), None)) is None:
            if isinstance(wanted, torch.nn.Parameter):
                raise CommandError(f"the adapter needs {keys[0]}, which the base does not have")
            return torch.zeros(wanted.shape, dtype=wanted.dtype)
        tokens = {token for each in keys for token in trained.updates.tokens.get(each, ())}
        return _resized(key, self._base[key], wanted, tokens) if self._is_resized(key) else self._base[key]

    def _still_tied(self, keys: list[str]) -> list[list[str]]:
        """Split keys that are tied in the base into subsets that still share their values after training.

        A LoRA acts on its own layer alone, and peft copies each module in `modules_to_save`. Both untie a weight.
        """
        config, updates = self._trained.adapter_config, self._trained.updates
        copies = [key for key in keys if key in self._trained.saved and config.may_be_trained_copy(key)]
        if len(keys) == 1 or (copies and config.get("ensure_weight_tying")):
            return [keys]
        stored = [key for key in keys if key in self._base]  # transformers unties what differs in the checkpoint.
        differing = [key for key in stored[1:] if not lazy.equal(self._base[stored[0]], self._base[key])]
        if not (copies or differing) and self._share_one_lora(keys):
            return [keys]
        with_lora = [key for key in keys if key in updates.by_key and key not in updates.tokens]
        untied_slots = set(map(self._slot, (*copies, *differing, *with_lora)))
        subsets = defaultdict[object, list[str]](list)
        for key in keys:
            subsets[slot if (slot := self._slot(key)) in untied_slots else None].append(key)
        return list(subsets.values())

    def _share_one_lora(self, keys: list[str]) -> bool:
        """Whether these are an embedding and a head to which `ensure_weight_tying` gave the same factors."""
        updates = [self._trained.updates.by_key.get(key, []) for key in keys]
        return len(keys) == 2 and all(updates) and weight_updates.is_same_lora(updates[0][0], updates[1][0])

    def _slot(self, key: str) -> tuple[int, str]:
        """The (parent's id, attribute) at which peft replaces this key's module. A parent may have several paths."""
        parent, _, name = key.rpartition(".")[0].rpartition(".")
        return id(self._model.get_submodule(parent)), name

    def _untie_in_config(self, pairs: list[tuple[str, str]]) -> None:
        """Change the config's fields so that transformers loads each pair as two tensors. Refuse if it would not."""
        trained, config = self._trained, self._model.config
        # The T5 family also reads the flag as whether to scale its outputs, so there it must stay.
        if not (config.is_encoder_decoder and hasattr(config, "d_kv")):
            for part in model_config.holders(trained.fields):
                part["tie_word_embeddings"] = False
        rebuilt = trained.base.build(trained.fields, trained.model_class)
        # Whatever the flag says, transformers 5 does not tie these keys if their tensors differ in the checkpoint.
        kept_apart = getattr(rebuilt.model, "all_tied_weights_keys", {})
        for one, other in pairs:
            if rebuilt.empty[one] is rebuilt.empty[other] and not (one in kept_apart or other in kept_apart):
                advice = "Merge and serve with transformers 5, or serve"
                raise CommandError(
                    f"training made {other} differ from {one}, but {type(rebuilt.model).__name__} cannot load them "
                    f"untied. {advice if transformers.__version__.startswith('4.') else 'Serve'} the adapter unmerged."
                )


def _resized(key: str, tensor: lazy.AnyTensor, wanted: torch.Tensor, trained_tokens: set[int]) -> lazy.AnyTensor:
    """`tensor`, cut or padded with zeros to the shape of `wanted`.

    A parameter's new rows were random in training, so each must be a trained token, which replaces the zeros later.
    """
    if not isinstance(wanted, torch.nn.Parameter):
        growth = [new - old for old, new in zip(tensor.shape, wanted.shape, strict=True)]
        return torch.nn.functional.pad(lazy.materialize(tensor), [pad for more in growth[::-1] for pad in (0, more)])
    rows = wanted.shape[0]
    if wanted.shape[1:] != tuple(tensor.shape[1:]) or any(
        row not in trained_tokens for row in range(tensor.shape[0], rows)
    ):
        raise CommandError(
            f"the adapter was trained with {rows} rows of {key}, but the base has {tensor.shape[0]}, and the new ones "
            "were not saved. Save it with save_embedding_layers=True, or with that layer in modules_to_save."
        )
    if len(tensor.shape) == 1:
        return lazy.materialize(tensor)[:rows]
    zeros = torch.zeros((), dtype=tensor.dtype).expand(rows, tensor.shape[1])
    return lazy.narrow(lazy.cat([lazy.of(tensor), lazy.of(zeros)]), 0, range(rows))
