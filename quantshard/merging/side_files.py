"""What a model needs beside its weights and config: tokenizer or processor, chat template, generation config."""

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
PATTERNS = (*_TOKENIZER, *_TEMPLATES, *_OTHERS)


def collect(base: Path, adapter: Path) -> dict[str, bytes]:
    """The adapter's win. Its tokenizer is taken whole, since the base's files would contradict it."""
    files = _find(base, _OTHERS) | _find(adapter, _OTHERS[:2])
    files |= {} if _find(adapter, _VOCABULARY) else _find(base, _TOKENIZER)
    files |= _find(adapter, _TOKENIZER)
    return {name: path.read_bytes() for name, path in files.items()} | (_templates(adapter) or _templates(base))


def _find(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path for path in found if path.is_file()}


def _fields(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _templates(folder: Path) -> dict[str, bytes]:
    """As files, which transformers prefers to a template in the other folder's tokenizer config."""
    if files := _find(folder, _TEMPLATES):
        return {name: path.read_bytes() for name, path in files.items()}
    inside = _fields(folder / "tokenizer_config.json").get("chat_template") or []
    named = {"default": inside} if isinstance(inside, str) else {each["name"]: each["template"] for each in inside}
    return {
        _TEMPLATES[0] if name == "default" else f"additional_chat_templates/{Path(name).name}.jinja": text.encode()
        for name, text in named.items()
    }


def check_tokenizer(base: Path, adapter: Path, vocabulary: int | None) -> None:
    """Warn where the adapter's tokenizer has gone another way than the model."""
    own, inherited = (
        {each["content"]: each["id"] for each in _fields(folder / "tokenizer.json").get("added_tokens", ())}
        for folder in (adapter, base)
    )
    if beyond := [
        text for text, number in own.items() if vocabulary and number >= vocabulary and text not in inherited
    ]:
        warn(
            f"the adapter's tokenizer adds {beyond[0]}, but the embeddings have only {vocabulary} rows. If they were "
            "resized, save the adapter with save_embedding_layers=True."
        )
    end = _fields(adapter / "tokenizer_config.json").get("eos_token")
    generation = _fields(adapter / "generation_config.json") or _fields(base / "generation_config.json")
    stops = generation.get("eos_token_id")
    number = own.get(end["content"] if isinstance(end, dict) else end)
    if None not in (number, stops) and number not in (stops if isinstance(stops, list) else [stops]):
        warn(f"the adapter's tokenizer ends with token {number}. Add it to eos_token_id in generation_config.json.")
