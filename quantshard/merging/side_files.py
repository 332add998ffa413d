"""What a model needs beside its weights and config: tokenizer or processor, chat template, generation config."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quantshard.json_file import read_json
from quantshard.merging import warn

_VOCABULARY = (
    "tokenizer.json",
    "*vocab*.json",
    "*vocab*.txt",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "*.spm",
    "tekken.json",
)
_TOKENIZER = (
    *_VOCABULARY,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "*merges.txt",
    "*.codes",
    "dict.txt",
    "normalizer.json",
)
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*")
_OTHERS = ("generation_config.json", "*processor_config.json", "*.py", "LICENSE*", "NOTICE*", "USE_POLICY*")
_PROCESSOR = "processor_config.json"
_NESTED = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}
PATTERNS = (*_TOKENIZER, *_TEMPLATES, *_OTHERS)


def collect(base: Path, adapter: Path) -> dict[str, bytes]:
    """The adapter's win. Its tokenizer is taken whole, since the base's files would contradict it."""
    files = _find(base, _OTHERS) | _find(adapter, _OTHERS[:2])
    files |= {} if _find(adapter, _VOCABULARY) else _find(base, _TOKENIZER)
    files |= _find(adapter, _TOKENIZER)
    found = {name: path.read_bytes() for name, path in files.items()} | _chosen_templates(base, adapter)
    if files.get(_PROCESSOR) == base / _PROCESSOR and (own := _find(adapter, ["*preprocessor_config.json"])):
        # transformers 5 nests these settings in the processor's, and reads those first.
        nested = {part for name in own for part in _NESTED.get(name, ())}
        kept = {name: value for name, value in read_json(base / _PROCESSOR).items() if name not in nested}
        found[_PROCESSOR] = json.dumps(kept, indent=2).encode()
    return found


def _chosen_templates(base: Path, adapter: Path) -> dict[str, bytes]:
    """An adapter that has only saved the base's tokenizer again leaves the processor its own template."""
    own, inherited = _templates(adapter), _templates(base)
    is_the_tokenizers = own == _templates_in_tokenizer(base) and not _find(adapter, ["*processor_config.json"])
    return inherited | own if is_the_tokenizers and "chat_template.json" in inherited else own or inherited


def _find(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path for path in found if path.is_file()}


def _fields(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _templates(folder: Path) -> dict[str, bytes]:
    """As files, which transformers prefers to a template in the other folder's tokenizer config."""
    files = {name: path.read_bytes() for name, path in _find(folder, _TEMPLATES).items()}
    return files or _templates_in_tokenizer(folder)


def _templates_in_tokenizer(folder: Path) -> dict[str, bytes]:
    inside = _fields(folder / "tokenizer_config.json").get("chat_template") or []
    named = {"default": inside} if isinstance(inside, str) else {each["name"]: each["template"] for each in inside}
    return {
        _TEMPLATES[0] if name == "default" else f"additional_chat_templates/{Path(name).name}.jinja": text.encode()
        for name, text in named.items()
    }


def _added_tokens(folder: Path) -> dict[str, int]:
    return {each["content"]: each["id"] for each in _fields(folder / "tokenizer.json").get("added_tokens", ())}


def special_token(folder: Path, role: str) -> int | None:
    token = _fields(folder / "tokenizer_config.json").get(role) or ""
    return _added_tokens(folder).get(token["content"] if isinstance(token, dict) else token)


def check_tokenizer(base: Path, adapter: Path, vocabulary: int | None) -> None:
    """Warn where the adapter's tokenizer has gone another way than the model."""
    own, inherited = _added_tokens(adapter), _added_tokens(base)
    if beyond := [text for text in own if vocabulary and own[text] >= vocabulary and text not in inherited]:
        warn(
            f"the adapter's tokenizer adds {beyond[0]}, but the embeddings have only {vocabulary} rows. If they were "
            "resized, save the adapter with save_embedding_layers=True."
        )
    generation = _fields(adapter / "generation_config.json") or _fields(base / "generation_config.json")
    end, stops = special_token(adapter, "eos_token"), generation.get("eos_token_id")
    if None not in (end, stops) and end not in (stops if isinstance(stops, list) else [stops]):
        warn(f"the adapter's tokenizer ends with token {end}. Add it to eos_token_id in generation_config.json.")
