"""Chooses the files that a model needs beside its weights and config: tokenizer, chat template, code and so on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantshard.cli.inputs import model_code
from quantshard.cli.inputs.json_file import read_bytes, read_json
from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.errors import CommandError

TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"

# The names are those of VOCAB_FILES_NAMES in transformers' tokenizers, and of Mistral's and tiktoken's files.
_VOCABULARIES = """
    tokenizer.json vocab.json vocab.txt vocab-src.json tokenizer.model tokenizer.model.v* spiece.model spm.model
    spm_char.model sentencepiece.model sentencepiece.bpe.model source.spm prophetnet.tokenizer tekken.json
    tiktoken.model *.tiktoken
""".split()  # noqa: SIM905
_BESIDE_A_VOCABULARY = """
    merges.txt bpe.codes dict.txt normalizer.json entity_vocab.json target_vocab.json vocab-tgt.json target.spm
    word_shape.json word_pronunciation.json emoji.json byte_maps.json
""".split()  # noqa: SIM905
_OF_CUSTOM_TOKENIZERS = ("*vocab*.json", "*vocab*.txt", "*merges.txt", "*.model", "*.spm", "*.codes")
_TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_SETTINGS = (GENERATION_CONFIG, "*processor_config.json")
_LICENCES = ("LICENSE*", "NOTICE*", "USE_POLICY*")
_PROCESSOR = "processor_config.json"
_NESTED = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}
_TOKENIZER = (*_VOCABULARIES, *_BESIDE_A_VOCABULARY, *_TOKENIZER_SETTINGS)
PATTERNS = (*_TOKENIZER, *_TEMPLATES, *_SETTINGS, *_LICENCES)


@dataclass(frozen=True)
class SideFile:
    source: Path
    """The file that it is copied or made from. It gets no wider permissions than that has."""
    edited: bytes | None = None

    def read(self) -> bytes:
        return read_bytes(self.source) if self.edited is None else self.edited

    def with_fields(self, fields: dict[str, Any]) -> "SideFile":
        return replace(self, edited=json.dumps(fields, indent=2).encode() + b"\n")


Files = dict[str, SideFile]
"""By their names in the result."""


def fields_of(files: Files, name: str) -> dict[str, Any]:
    """Those of a JSON file as it was found, or none if there is no such file."""
    return read_json(files[name].source) if name in files else {}


def collect(base: ModelFolder, adapter: ModelFolder, config: dict[str, Any]) -> Files:
    """The adapter's files take the place of the base's. `config` has the fields of config.json."""
    own = _find(adapter, _SETTINGS)
    files = _find(base, (*_SETTINGS, *_LICENCES)) | own | _chosen_tokenizer(base, adapter)
    files |= _chosen_templates(base, adapter) | _code(base, adapter, config, files)
    if _PROCESSOR in files and _PROCESSOR not in own and own.keys() & _NESTED:
        # transformers 5 nests these settings in the processor's, and reads those first.
        nested = {part for name in own for part in _NESTED.get(name, ())}
        kept = {name: value for name, value in fields_of(files, _PROCESSOR).items() if name not in nested}
        files[_PROCESSOR] = files[_PROCESSOR].with_fields(kept)
    return files


def _find(folder: ModelFolder, patterns: Iterable[str]) -> Files:
    return {name: SideFile(folder.file(name)) for name in folder.find(patterns)}


def tokenizer_of(folder: ModelFolder) -> Files:
    if "auto_map" not in folder.fields(TOKENIZER_CONFIG):
        return _find(folder, _TOKENIZER)
    folder.fetch(_OF_CUSTOM_TOKENIZERS)  # A tokenizer with code of its own names its files as it likes.
    return _find(folder, (*_TOKENIZER, *_OF_CUSTOM_TOKENIZERS))


def _chosen_tokenizer(base: ModelFolder, adapter: ModelFolder) -> Files:
    """A tokenizer that was saved with the adapter is taken whole, since the base's files would contradict it."""
    own, inherited = tokenizer_of(adapter), tokenizer_of(base)
    shared = (own.keys() & inherited.keys()) - {*_TOKENIZER_SETTINGS, *_BESIDE_A_VOCABULARY}
    if "tokenizer.json" in own or (TOKENIZER_CONFIG in own and (shared or adapter.find(_VOCABULARIES))):
        return own
    return inherited | _find(adapter, _TOKENIZER_SETTINGS)


def _code(base: ModelFolder, adapter: ModelFolder, config: dict[str, Any], files: Files) -> Files:
    """The base's code, and that of a tokenizer or processor which only the adapter has."""
    configs = [name for name in files if name.endswith((TOKENIZER_CONFIG, "processor_config.json"))]
    classes = [each for name in configs for each in model_code.named_classes(fields_of(files, name))]
    wanted = (adapter, classes), (base, [*classes, *model_code.named_classes(config)])
    return {name: SideFile(folder.file(name)) for folder, own in wanted for name in model_code.files_of(folder, own)}


def _chosen_templates(base: ModelFolder, adapter: ModelFolder) -> Files:
    """An adapter that has only saved the base's tokenizer again leaves the processor its own template."""
    own, inherited = _templates(adapter), _templates(base)
    texts = [{name: each.read() for name, each in files.items()} for files in (own, _templates_in_tokenizer(base))]
    is_the_tokenizers = texts[0] == texts[1] and not adapter.find(["*processor_config.json"])
    return inherited | own if is_the_tokenizers and "chat_template.json" in inherited else own or inherited


def _templates(folder: ModelFolder) -> Files:
    """As files, which transformers prefers to a template in the other folder's tokenizer config."""
    return _find(folder, _TEMPLATES) or _templates_in_tokenizer(folder)


def _templates_in_tokenizer(folder: ModelFolder) -> Files:
    source, inside = folder.file(TOKENIZER_CONFIG), folder.fields(TOKENIZER_CONFIG).get("chat_template") or []
    try:
        named = {"default": inside} if isinstance(inside, str) else {each["name"]: each["template"] for each in inside}
        return {_template_file(name): SideFile(source, text.encode()) for name, text in named.items()}
    except (TypeError, KeyError, AttributeError) as error:
        raise CommandError(f"the chat_template in {source} is neither a text nor a list of named texts") from error


def _template_file(name: str) -> str:
    return _TEMPLATES[0] if name == "default" else f"additional_chat_templates/{Path(name).name}.jinja"
