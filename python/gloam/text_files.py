"""The tokenizer and configs of a model that an `Engine` has loaded, with an adapter's own text files in their place.

src/formats/text_files.cpp has the same rules for the program.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from gloam.errors import Error

_SETTINGS = "tokenizer_config.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER = (*_VOCABULARIES, _SETTINGS, "special_tokens_map.json", "added_tokens.json", "merges.txt")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")


class TextFiles:
    def __init__(self, model: str, adapter: str | None) -> None:
        self._model = _folder(model, "config.json")
        self._adapter = None if adapter is None else _folder(adapter, "adapter_config.json")

    def text_config(self) -> dict[str, Any]:
        config = _read(self._model / "config.json")
        return config.get("text_config") or config

    def generation_config(self) -> dict[str, Any]:
        own = self._adapter and _read(self._adapter / "generation_config.json")
        return own or _read(self._model / "generation_config.json")

    def tokenizer(self, **settings: object) -> Any:
        files = _find(self._model, "config.json", *_TOKENIZER, *_TEMPLATES)
        own = _find(self._adapter, *_TOKENIZER, *_TEMPLATES) if self._adapter else {}
        if (files | own).keys().isdisjoint(_VOCABULARIES):
            raise Error(f"{self._model} has no tokenizer. Copy the model's tokenizer.json and {_SETTINGS} there.")
        if self._adapter is None or not own:
            return _load(self._model, settings)

        has_template = _find(self._adapter, *_TEMPLATES) or _read(self._adapter / _SETTINGS).get("chat_template")
        replaced = set(_find(self._model, *_TEMPLATES) if has_template else ())
        if not own.keys().isdisjoint(_VOCABULARIES):  # A lone tokenizer.json needs the base's settings.
            replaced.update(_TOKENIZER if _SETTINGS in own else _VOCABULARIES)
        with tempfile.TemporaryDirectory() as mixture:
            for name, file in ({name: files[name] for name in files.keys() - replaced} | own).items():
                Path(mixture, name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, Path(mixture, name))
            tokenizer = _load(Path(mixture), settings)
        if not tokenizer.chat_template and not files.keys().isdisjoint(_VOCABULARIES):
            tokenizer.chat_template = _load(self._model, {}).chat_template  # It may be inside the base's settings.
        return tokenizer


def _folder(name: str, config: str) -> Path:
    """The engine has fetched a hub id by now."""
    if Path(name).is_dir():
        return Path(name)
    if not isinstance(file := huggingface_hub.try_to_load_from_cache(name, config), str):
        raise Error(f"{name} is neither a folder nor in the hub's cache.")
    return Path(file).parent


def _find(folder: Path, *patterns: str) -> dict[str, Path]:
    return {str(file.relative_to(folder)): file for pattern in patterns for file in folder.glob(pattern)}


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _load(folder: Path, settings: dict[str, object]) -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        folder, local_files_only=True, trust_remote_code=False, **settings
    )
