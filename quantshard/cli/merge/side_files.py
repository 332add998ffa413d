"""Chooses the files that a model needs beside its weights and config: tokenizer, chat template, code and so on."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from quantshard.cli.inputs import model_code
from quantshard.cli.inputs.model_folder import ModelFolder, read_bytes, read_json
from quantshard.errors import CommandError

TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"

# The names are those of VOCAB_FILES_NAMES in transformers' tokenizers, and of Mistral's and tiktoken's files.
_VOCABULARIES = """
    tokenizer.json vocab.json vocab.txt vocab-src.json tokenizer.model tokenizer.model.v* spiece.model spm.model
    spm_char.model sentencepiece.model sentencepiece.bpe.model source.spm prophetnet.tokenizer tekken.json
    tiktoken.model *.tiktoken
""".split()  # noqa: SIM905
_VOCABULARY_EXTRAS = """
    merges.txt bpe.codes dict.txt normalizer.json entity_vocab.json target_vocab.json vocab-tgt.json target.spm
    word_shape.json word_pronunciation.json emoji.json byte_maps.json
""".split()  # noqa: SIM905
_CUSTOM_TOKENIZER_FILES = ("*vocab*.json", "*vocab*.txt", "*merges.txt", "*.model", "*.spm", "*.codes")
_TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_SETTINGS = (GENERATION_CONFIG, "*processor_config.json")
_LICENCES = ("LICENSE*", "NOTICE*", "USE_POLICY*")
_PROCESSOR = "processor_config.json"
_PROCESSOR_SECTIONS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}
_TOKENIZER = (*_VOCABULARIES, *_VOCABULARY_EXTRAS, *_TOKENIZER_SETTINGS)
PATTERNS = (*_TOKENIZER, *_TEMPLATES, *_SETTINGS, *_LICENCES)
"""The files to download from the hub."""


class SideFile(NamedTuple):
    """A small file of the output: a copy of `source`, or `edited` content in its place."""

    source: Path
    """The output gets no wider permissions than this file has."""
    edited: bytes | None = None

    def read(self) -> bytes:
        return read_bytes(self.source) if self.edited is None else self.edited

    def with_fields(self, fields: dict[str, Any]) -> "SideFile":
        """The same file, with these JSON fields as its content."""
        return self._replace(edited=json.dumps(fields, indent=2).encode() + b"\n")


Files = dict[str, SideFile]
"""Files by their names in the output folder."""


def fields_of(files: Files, name: str) -> dict[str, Any]:
    """The fields of a JSON file before any edit. Empty if there is no such file."""
    return read_json(files[name].source) if name in files else {}


def collect(base: ModelFolder, adapter: ModelFolder, config: dict[str, Any]) -> Files:
    """All side files of the output. The adapter's take precedence. `config` has the fields of config.json."""
    in_adapter = find(adapter, _SETTINGS)
    files = find(base, (*_SETTINGS, *_LICENCES)) | in_adapter | _chosen_tokenizer(base, adapter)
    files |= _chosen_templates(base, adapter) | _code(base, adapter, config, files)
    if _PROCESSOR in files and _PROCESSOR not in in_adapter and in_adapter.keys() & _PROCESSOR_SECTIONS:
        # transformers 5 nests these settings in the processor's, and reads those first.
        nested = {part for name in in_adapter for part in _PROCESSOR_SECTIONS.get(name, ())}
        kept = {name: value for name, value in fields_of(files, _PROCESSOR).items() if name not in nested}
        files[_PROCESSOR] = files[_PROCESSOR].with_fields(kept)
    return files


def find(folder: ModelFolder, patterns: Iterable[str]) -> Files:
    return {name: SideFile(folder.file(name)) for name in folder.find(patterns)}


def tokenizer_of(folder: ModelFolder) -> Files:
    """The files of the folder's tokenizer."""
    if "auto_map" not in folder.fields(TOKENIZER_CONFIG):
        return find(folder, _TOKENIZER)
    folder.fetch(_CUSTOM_TOKENIZER_FILES)  # A tokenizer with code of its own names its files as it likes.
    return find(folder, (*_TOKENIZER, *_CUSTOM_TOKENIZER_FILES))


def _chosen_tokenizer(base: ModelFolder, adapter: ModelFolder) -> Files:
    """The base's tokenizer with the adapter's settings, unless the adapter has a complete one.

    That is then used alone, since the base's files would contradict it.
    """
    in_adapter, in_base = tokenizer_of(adapter), tokenizer_of(base)
    shared = (in_adapter.keys() & in_base.keys()) - {*_TOKENIZER_SETTINGS, *_VOCABULARY_EXTRAS}
    if "tokenizer.json" in in_adapter or (TOKENIZER_CONFIG in in_adapter and (shared or adapter.find(_VOCABULARIES))):
        return in_adapter
    return in_base | find(adapter, _TOKENIZER_SETTINGS)


def _code(base: ModelFolder, adapter: ModelFolder, config: dict[str, Any], files: Files) -> Files:
    """The Python files of the base's custom code, and those of a tokenizer or processor which only the adapter has."""
    configs = [name for name in files if name.endswith((TOKENIZER_CONFIG, "processor_config.json"))]
    classes = [each for name in configs for each in model_code.named_classes(fields_of(files, name))]
    wanted = (adapter, classes), (base, [*classes, *model_code.named_classes(config)])
    return {
        name: SideFile(folder.file(name)) for folder, names in wanted for name in model_code.files_of(folder, names)
    }


def _chosen_templates(base: ModelFolder, adapter: ModelFolder) -> Files:
    """The adapter's chat templates, or else the base's.

    If the adapter only repeats the template of the base's tokenizer, the base's processor keeps its own as well.
    """
    in_adapter, in_base = _templates(adapter), _templates(base)
    texts = [
        {name: each.read() for name, each in files.items()} for files in (in_adapter, _templates_in_tokenizer(base))
    ]
    is_repeated = texts[0] == texts[1] and not adapter.find(["*processor_config.json"])
    return in_base | in_adapter if is_repeated and "chat_template.json" in in_base else in_adapter or in_base


def _templates(folder: ModelFolder) -> Files:
    """A folder's chat templates as separate files, which transformers prefers to any in a tokenizer config."""
    return find(folder, _TEMPLATES) or _templates_in_tokenizer(folder)


def _templates_in_tokenizer(folder: ModelFolder) -> Files:
    """The chat templates inside a folder's tokenizer_config.json, each as a file."""
    source, inside = folder.file(TOKENIZER_CONFIG), folder.fields(TOKENIZER_CONFIG).get("chat_template") or []
    try:
        named = {"default": inside} if isinstance(inside, str) else {each["name"]: each["template"] for each in inside}
        return {_template_file(name): SideFile(source, text.encode()) for name, text in named.items()}
    except (TypeError, KeyError, AttributeError) as error:
        raise CommandError(f"the chat_template in {source} is neither a text nor a list of named texts") from error


def _template_file(name: str) -> str:
    return _TEMPLATES[0] if name == "default" else f"additional_chat_templates/{Path(name).name}.jinja"
