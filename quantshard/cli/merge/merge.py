"""Runs a merge from start to end. All checks that can be made in advance come before the first write."""

import re
import shlex
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from quantshard import log
from quantshard.architectures import builtin_fields
from quantshard.checkpoint import Stored
from quantshard.cli.inputs import checkpoint_files, model_config
from quantshard.cli.inputs.model_folder import ModelFolder, is_commit, is_folder
from quantshard.cli.merge import (
    adapter_checks,
    adapter_config,
    base_checks,
    config_fields,
    dequantize,
    device,
    merged_tensors,
    out_folder,
    safetensors_writer,
    side_files,
    tokenizer_ids,
    trained_model,
)
from quantshard.cli.merge.base_values import BaseValues
from quantshard.cli.merge.outputs import Rounder
from quantshard.cli.merge.result import Builder, Result
from quantshard.errors import CommandError
from quantshard.saving import base_record


class Merged(NamedTuple):
    """A merge that has been checked. The tensors of `result` are yet to be computed."""

    result: Result
    changed_keys: list[str]
    """The keys of the weights that the adapter changes. Their scales have other keys."""
    base: ModelFolder
    adapter: ModelFolder
    weight_files: list[Path]
    trained: trained_model.TrainedModel
    values: BaseValues
    rounder: Rounder
    quantization_fields: Any
    """What the base's config had for its quantization."""


def merge(options: Namespace, before_writing: Callable[[], object]) -> None:
    """Merge as the command line's `options` say, and tell the user what was done."""
    out = Path(options.out)
    out_folder.check(out, [Path(name) for name in (options.base, options.adapter) if is_folder(name)])
    files: dict[str, side_files.SideFile] = {}

    def check_folders(base: ModelFolder, adapter: ModelFolder, fields: dict[str, Any]) -> None:
        out_folder.check(out, [base.path, adapter.path])
        files.update(side_files.collect(base, adapter, fields))

    result, _, base, adapter, weight_files, trained, values, rounder, quantization = prepare(options, check_folders)
    files |= tokenizer_ids.follow_adapter_tokenizer(trained, base, adapter, files)
    if result.format_name and result.quantization_config is None:
        files |= side_files.find(base, config_fields.QUANTIZATION_FILES)
    config_fields.set_quantization(trained.fields, quantization, result)
    files[out_folder.CONFIG] = side_files.SideFile(base.file("config.json")).with_fields(trained.fields)
    writer = safetensors_writer.Writer(result.outputs, int(options.shard_size * 2**30))
    compute_on = device.choose() if rounder.is_stochastic else device.CPU  # peft's bits are those of a CPU.

    before_writing()
    print(values, flush=True)
    contents = {name: file.read() for name, file in files.items()}
    size = writer.nbytes + sum(map(len, contents.values()))
    with out_folder.staged(out, size, out_folder.mode_for([base.path, adapter.path])) as folder:
        for name, data in contents.items():
            out_folder.write_file(folder / name, data, out_folder.mode_for([files[name].source]))
        mode = out_folder.mode_for(weight_files)
        # bitsandbytes quantizes on CUDA's default stream, whichever is current.
        writer.write(folder, mode, compute_on, own_streams=values.on_load is None)
    stored_as = result.format_name or str(trained.base.dtype).removeprefix("torch.")
    kind = f"{type(trained.key_map.model).__name__} in {stored_as}"
    labels = ", with labels named LABEL_0 and so on" if trained.has_numbered_labels else ""
    where = "CPU" if compute_on == device.CPU else "GPU"
    print(f"{out}: {kind}{labels}, {log.format_bytes(size)}, computed on the {where}. {result.note}".rstrip())
    print(rounder.cost)


def prepare(options: Namespace, before_download: Callable[..., None] = lambda *_: None) -> Merged:
    """Check the base and the adapter, and describe the result.

    `before_download(base, adapter, config_fields)` may refuse the merge before any weights are fetched.
    """
    adapter = ModelFolder.open(options.adapter, None, [adapter_config.FILE, base_record.FILE, *side_files.PATTERNS])
    config = adapter_config.AdapterConfig(adapter)
    base = _open_base(options.base, options.revision, config)
    fields = model_config.read_fields(base)
    quant_config = model_config.quantization_config(base, fields, dequantize.ADVICE)
    quantization_fields = config_fields.pop_quantization(fields)
    base_config = model_config.load(base, fields, options.trust_remote_code)
    fields |= builtin_fields(fields, transformers.CONFIG_MAPPING)  # Unpatched, it would leave Kimi's experts random.
    before_download(base, adapter, fields)
    adapter_weights, adapter_files = checkpoint_files.weights_of(adapter, base_record.ADAPTER_FILES)
    adapter_weights = _without_packed_head(adapter_weights)
    if not adapter_weights:
        raise CommandError(f"{adapter.name} has no tensors")
    record = base_checks.read_record(adapter, adapter_files[0], bool(options.onto))
    named = fields.pop("transformers_weights", None)  # A config may name its weight file.
    base_weights, base_files = checkpoint_files.weights_of(
        base, [str(named)] if named else checkpoint_files.MODEL_FILES
    )

    is_quantized = bool(quant_config) and any(map(dequantize.has_quantized_dtype, base_weights.values()))
    rounder = Rounder(options.rounding == "stochastic")
    try:
        dtype = config_fields.set_dtype(fields, options.dtype, base_weights, is_quantized)
        base_model = trained_model.BaseModel(base.name, base_config, fields, dtype, record and record.id2label)
        candidates = trained_model.candidates(base_model, config, adapter_weights)
        trained = adapter_checks.first_if_complete(candidates, base_weights)
        adapter_checks.check_values(trained, adapter_weights)
        values = BaseValues(trained.key_map, base_weights, quant_config, dtype, options.onto, record)
        if record and not options.allow_other_base:
            base_checks.check_base(record, base.name, trained.key_map, base_weights, quant_config, bool(options.onto))
            base_checks.check_edits(record, trained.saved)
        builder = Builder(options.format, values, trained, rounder)
        groups = values.groups(stacks_experts=not builder.is_quantized)
        weights = merged_tensors.MergedTensors(trained, groups, dtype).weights(options.dtype is not None)
        result = builder.build(weights)
    except re.error as error:
        raise CommandError(f"a config has a pattern that is no regular expression: {error.pattern!r}") from error
    except ValueError as error:
        raise CommandError(str(error)) from error
    changed = [key for key, weight in weights.items() if weight.after is not None]
    files = [*base_files, *adapter_files]
    return Merged(result, changed, base, adapter, files, trained, values, rounder, quantization_fields)


def _without_packed_head(tensors: Stored) -> Stored:
    """An adapter's tensors, less the base's own quantized head, which was saved along with a LoRA on that head."""
    scales = (key.rpartition(".") for key in tensors if key.endswith((".base_layer.weight.absmax", ".base_layer.SCB")))
    of_bitsandbytes = tuple(
        f"{path.removesuffix('.weight')}.{name}" for path, _, _ in scales for name in ("weight", "SCB")
    )

    def is_packed(key: str, tensor: Any) -> bool:
        is_packing = key.endswith(".weight") and tensor.dtype == torch.uint8 and len(tensor.shape) == 1  # From 0.1.0.
        return is_packing or key.startswith(of_bitsandbytes)

    return {key: each for key, each in tensors.items() if not is_packed(key, each)}


def _open_base(name: str, revision: str | None, config: adapter_config.AdapterConfig) -> ModelFolder:
    """Open the base at `revision`, or else at the one that the adapter records. Weights are not downloaded yet."""
    recorded, trained_on = config.get("revision"), config.get("base_model_name_or_path") or name
    is_same_repository = trained_on.lower() == name.lower()
    if recorded and not is_folder(name):
        if revision is None and not is_same_repository:
            raise CommandError(
                f"the adapter was trained on revision {recorded} of {trained_on}. Say which revision of {name} has "
                f"those weights, as in --revision {shlex.quote(recorded)}"
            )
        # A branch may have moved since the training, so the user may name a commit in its place.
        if is_same_repository and revision not in (None, recorded) and not is_commit(revision):
            raise CommandError(
                f"the adapter was trained on revision {recorded}, not {revision}. Leave --revision out."
            )
        revision = revision or recorded
    patterns = [*model_config.FILES, *config_fields.QUANTIZATION_FILES, "*.index.json", *side_files.PATTERNS]
    folder = ModelFolder.open(name, revision, patterns)
    if (snapshot := folder.snapshot) and is_commit(recorded) and snapshot.name != recorded:
        repository = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
        if repository.lower() == trained_on.lower():
            raise CommandError(
                f"the adapter was trained on commit {recorded}, but {name} is {snapshot.name}. Name the base as "
                f"{shlex.quote(trained_on)}, without --revision."
            )
    return folder
