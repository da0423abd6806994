"""Public models: by name on the Hugging Face hub, or in a folder that timm or transformers has saved."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import UserError
from .base import TORCH_SUFFIXES

WEIGHTS_SUFFIXES = (".safetensors", *TORCH_SUFFIXES)


def is_public_name(name: str) -> bool:
    """`owner/model`, or timm's `model.tag`."""
    return bool(re.fullmatch(r"[\w-]+/[\w.-]+|\w+\.[\w-]+", name)) and not name.endswith(WEIGHTS_SUFFIXES)


def is_public(where: str | Path) -> bool:
    path = Path(where).expanduser()
    if path.exists():
        return (path / "config.json").is_file()
    return is_public_name(str(where)) and not Path(path.parts[0]).is_dir()


def is_text_config(config: dict[str, Any]) -> bool:
    return "vocab_size" in config and "num_channels" not in config  # BEiT has a vocabulary too


class PublicModel(NamedTuple):
    repository: str

    def file(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        is_folder = Path(self.repository).is_dir()
        return Path(self.repository, name) if is_folder else Path(hf_hub_download(self.repository, name))

    def json(self, name: str) -> dict[str, Any]:
        return json.loads(self.file(name).read_text())

    def optional_json(self, name: str) -> Any:
        """Empty if the model has no such file. A failed download is still an error."""
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return self.json(name)
        except (FileNotFoundError, EntryNotFoundError):
            return {}


@contextmanager
def public_model(where: str | Path, owner: str = "timm/") -> Iterator[PublicModel]:
    """Within it, a failure to find or read the model is the user's error. `owner` goes before a name that has none."""
    path = Path(where).expanduser()
    try:
        yield PublicModel(str(path) if path.is_dir() or "/" in str(where) else f"{owner}{where}")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip().partition("\n")[0]
        raise UserError(f"{where} is not a run, and cannot be loaded as a public model: {reason}") from error
