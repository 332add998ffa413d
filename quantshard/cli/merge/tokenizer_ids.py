"""Makes the merged model agree with the adapter's tokenizer: on its size, and on the token that ends a text."""

import functools

import transformers

from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.cli.merge import side_files, trained_model
from quantshard.errors import CommandError


class _TokenIds:
    """The token ids of a saved tokenizer. Loading it with transformers would follow any paths in its files."""

    def __init__(self, files: side_files.Files) -> None:
        self._fields = functools.cache(lambda name: side_files.fields_of(files, name))
        try:
            by_id = self._fields(side_files.TOKENIZER_CONFIG).get("added_tokens_decoder") or {}
            self.added = {
                **{text: int(number) for text, number in self._fields("added_tokens.json").items()},
                **{each["content"]: int(number) for number, each in by_id.items()},
                **{
                    each["content"]: int(each["id"])
                    for each in self._fields("tokenizer.json").get("added_tokens") or ()
                },
            }
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            folder = next(iter(files.values())).source.parent
            raise CommandError(f"the added tokens of the tokenizer in {folder} are damaged: {error!r}") from error

    def text_of(self, role: str) -> str | None:
        """The text of a special token. `role` is a key such as `eos_token`."""
        in_config = self._fields(side_files.TOKENIZER_CONFIG).get(role)
        token = in_config or self._fields("special_tokens_map.json").get(role)
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) else None

    def id_of(self, role: str) -> int | None:
        """The id of a special token, if the files give one."""
        if (text := self.text_of(role)) is None or text in self.added:
            return self.added.get(text or "")
        vocabulary = (self._fields("tokenizer.json").get("model") or {}).get("vocab") or self._fields("vocab.json")
        if isinstance(vocabulary, list):  # A Unigram model lists tokens with their scores.
            vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
        return vocabulary.get(text)


def follow_adapter_tokenizer(
    trained: trained_model.TrainedModel, base: ModelFolder, adapter: ModelFolder, files: side_files.Files
) -> side_files.Files:
    """If `files` has a tokenizer from the adapter, adjust `trained.fields` to it, and return the files that change.

    The generation config changes if it does not yet stop at that tokenizer's end token.
    """
    if not any(files.get(name) == file for name, file in side_files.tokenizer_of(adapter).items()):
        return {}
    ids, base_ids = _TokenIds(files), _TokenIds(side_files.tokenizer_of(base))
    model, rows = trained.key_map.model, trained.vocab_size
    for token, number in ids.added.items():
        if rows and number >= rows and token not in base_ids.added:
            raise CommandError(
                f"the adapter's tokenizer adds {token!r}, but the embeddings have only {rows} rows. If they were "
                "resized, save the adapter with save_embedding_layers=True. If not, remove the tokenizer's files "
                "from the adapter's folder."
            )
    if trained.has_new_head and trained.fields.get("pad_token_id") is None:  # A classifier needs it for batches.
        trained.fields["pad_token_id"] = ids.id_of("pad_token")

    if not model.can_generate() or (text := ids.text_of("eos_token")) is None:
        return {}
    if (end := ids.id_of("eos_token")) is None:
        if text == base_ids.text_of("eos_token"):
            return {}
        raise CommandError(
            f"the adapter's tokenizer ends texts with {text!r}, but its files give no id for that. Save it "
            "with tokenizer.save_pretrained."
        )
    defaults = transformers.GenerationConfig.from_model_config(model.config).to_diff_dict()
    fields = (
        side_files.fields_of(files, side_files.GENERATION_CONFIG)
        if side_files.GENERATION_CONFIG in files
        else defaults
    )
    stop_ids = defaults.get("eos_token_id") if fields.get("eos_token_id") is None else fields["eos_token_id"]
    stop_ids = stop_ids if isinstance(stop_ids, list) else [] if stop_ids is None else [stop_ids]
    # A decoder without any end token, such as MusicGen's, does not write this tokenizer's tokens.
    if end in stop_ids or (model.config.is_encoder_decoder and not stop_ids):
        return {}
    fields.pop("_from_model_config", None)  # With it, transformers 4 may take the model's config instead.
    source = files.get(side_files.GENERATION_CONFIG, side_files.SideFile(base.file("config.json")))
    return {side_files.GENERATION_CONFIG: source.with_fields(fields | {"eos_token_id": [*stop_ids, end]})}
