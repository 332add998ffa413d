"""Makes the merged model agree with the adapter's tokenizer: on its size, and on the token that ends a text."""

import functools
from collections.abc import Callable
from typing import Any

from quantshard.cli.merge import side_files
from quantshard.cli.merge.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG, Files, SideFile
from quantshard.cli.merge.target import vocabulary_of
from quantshard.errors import CommandError


class Tokens:
    """The ids of a saved tokenizer. Its files are read here, since transformers would follow the paths in them."""

    def __init__(self, files: Files) -> None:
        self._fields: Callable[[str], dict[str, Any]] = functools.cache(lambda name: side_files.fields_of(files, name))
        try:
            by_id = self._fields(TOKENIZER_CONFIG).get("added_tokens_decoder") or {}
            self.added = {text: int(number) for text, number in self._fields("added_tokens.json").items()}
            self.added |= {each["content"]: int(number) for number, each in by_id.items()}
            fast = self._fields("tokenizer.json").get("added_tokens") or ()
            self.added |= {each["content"]: int(each["id"]) for each in fast}
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            folder = next(iter(files.values())).source.parent
            raise CommandError(f"the added tokens of the tokenizer in {folder} are damaged: {error!r}") from error

    def text_of(self, role: str) -> str | None:
        """`role` is a key such as `eos_token`."""
        token = self._fields(TOKENIZER_CONFIG).get(role) or self._fields("special_tokens_map.json").get(role)
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) else None

    def id_of(self, role: str) -> int | None:
        if (text := self.text_of(role)) is None or text in self.added:
            return self.added.get(text or "")
        vocabulary = (self._fields("tokenizer.json").get("model") or {}).get("vocab") or self._fields("vocab.json")
        if isinstance(vocabulary, list):  # A Unigram model lists tokens with their scores.
            vocabulary = {entry[0]: number for number, entry in enumerate(vocabulary)}
        return vocabulary.get(text)


def check_size(own: Tokens, inherited: Tokens, config: Any) -> None:
    rows = vocabulary_of(config)
    for text in (text for text, number in own.added.items() if rows and number >= rows):
        if text not in inherited.added:
            raise CommandError(
                f"the adapter's tokenizer adds {text!r}, but the embeddings have only {rows} rows. If they were "
                "resized, save the adapter with save_embedding_layers=True. If not, remove the tokenizer's files "
                "from the adapter's folder."
            )


def stopping_at_the_end(own: Tokens, inherited: Tokens, model: Any, files: Files, config_file: SideFile) -> Files:
    """A generation config that also stops at the tokenizer's end token, or nothing if the present one does."""
    from transformers import GenerationConfig

    if not model.can_generate() or (text := own.text_of("eos_token")) is None:
        return {}
    if (end := own.id_of("eos_token")) is None:
        if text == inherited.text_of("eos_token"):
            return {}
        raise CommandError(
            f"the adapter's tokenizer ends texts with {text!r}, but its files give no id for that. Save it "
            "with tokenizer.save_pretrained."
        )
    implied = GenerationConfig.from_model_config(model.config).to_diff_dict()
    fields = side_files.fields_of(files, GENERATION_CONFIG) if GENERATION_CONFIG in files else implied
    stops = implied.get("eos_token_id") if fields.get("eos_token_id") is None else fields["eos_token_id"]
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    # A decoder without any end token, such as MusicGen's, does not write this tokenizer's tokens.
    if end in stops or (model.config.is_encoder_decoder and not stops):
        return {}
    fields.pop("_from_model_config", None)  # With it, transformers 4 may take the model's config instead.
    source = files.get(GENERATION_CONFIG, config_file)
    return {GENERATION_CONFIG: source.with_fields(fields | {"eos_token_id": [*stops, end]})}
