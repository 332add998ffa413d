"""Opens the base and the adapter, in a folder or on the hub."""

import shlex

from quantshard.cli.inputs import model_config
from quantshard.cli.inputs.model_folder import ModelFolder, is_commit, is_folder
from quantshard.cli.merge import adapter_fields, side_files
from quantshard.cli.merge.adapter_config import AdapterConfig
from quantshard.errors import CommandError


def open_adapter(name: str) -> ModelFolder:
    """From the hub, this fetches only the small files."""
    return ModelFolder.open(name, None, [adapter_fields.FILE, *side_files.PATTERNS])


def open_base(name: str, revision: str | None, adapter: AdapterConfig) -> ModelFolder:
    """At `revision`, or else at the one that the adapter records. From the hub, this fetches only the small files."""
    recorded, trained_on = adapter.get("revision"), adapter.get("base_model_name_or_path") or name
    is_same_repository = trained_on.lower() == name.lower()
    if recorded and not is_folder(name):
        if revision is None and not is_same_repository:
            raise CommandError(
                f"the adapter was trained on revision {recorded} of {trained_on}. Say which revision of {name} has "
                f"those weights, as in --revision {shlex.quote(recorded)}"
            )
        # A branch may have moved since the training, so a commit may stand in for it.
        if is_same_repository and revision not in (None, recorded) and not is_commit(revision or ""):
            raise CommandError(
                f"the adapter was trained on revision {recorded}, not {revision}. Leave --revision out."
            )
        revision = revision or recorded
    folder = ModelFolder.open(name, revision, [*model_config.FILES, "*.index.json", *side_files.PATTERNS])
    if (snapshot := folder.snapshot) and is_commit(recorded or "") and snapshot.name != recorded:
        repository = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
        if repository.lower() == trained_on.lower():
            raise CommandError(
                f"the adapter was trained on commit {recorded}, but {name} is {snapshot.name}. Name the base as "
                f"{shlex.quote(trained_on)}, without --revision."
            )
    return folder
