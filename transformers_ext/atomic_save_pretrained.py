"""A model or adapter replaces an earlier save only once all of its files are written."""

import os
from typing import Any

from quantshard.patching import Hook, Patch, Proceed, patcher
from quantshard.saving.staging import Folder, staged


def _save_model(proceed: Proceed, self: Any, save_directory: Folder, is_main_process: bool, **options: Any) -> None:
    writes = getattr(self, "should_save_on_this_rank", bool)(is_main_process)
    if not writes or options.get("distributed_checkpoint"):  # There, the ranks read each other's files.
        return proceed()
    if not options.get("push_to_hub"):
        return _save_staged(proceed, save_directory, is_main_process)

    timestamps = self._get_files_timestamps(save_directory) if os.path.isdir(save_directory) else {}

    def from_final_folder(
        upload: Proceed, folder: str, repo_id: str, staged_timestamps: object, **kwargs: object
    ) -> None:
        upload(save_directory, repo_id, timestamps, **kwargs)

    with (
        patcher.wrapping(self, "_upload_modified_files", from_final_folder),
        patcher.postponing(self, "_upload_modified_files"),  # A failed upload must not undo the save.
        staged(save_directory) as folder,
    ):
        proceed(save_directory=folder, repo_id=options.get("repo_id", os.path.basename(save_directory)))


def _save_staged(proceed: Proceed, save_directory: Folder, is_main_process: bool) -> None:
    """Writes into a staging folder, whose files replace the earlier save when all are written."""
    if not is_main_process:
        return proceed()
    with staged(save_directory) as folder:
        proceed(save_directory=folder)


PATCH = Patch(
    module=__name__,
    symptom="A save_pretrained that fails leaves a mixture of two saves, which opens without an error",
    uses=tuple(
        f"transformers.modeling_utils:PreTrainedModel.{name}"
        for name in ("_get_files_timestamps", "_upload_modified_files")
    ),
    landed=("transformers.utils.staging:staged_directory", "peft.utils.staging:staged_directory"),
    hooks=(
        Hook("transformers.modeling_utils:PreTrainedModel.save_pretrained", _save_model),
        Hook("peft.peft_model:PeftModel.save_pretrained", _save_staged, "peft"),
    ),
)
