"""An image classifier, and its file: a backbone, its preprocessing, a linear head and the names of the classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter
from torch import nn

from ...common.errors import UserError
from ...common.tensor_files import read_tensors, write_tensors
from .base import described_by, load_strictly
from .images import ImageEncoder, load_image_encoder

KEY = "classifier"  # in the file's description


@dataclass
class Classifier:
    encoder: ImageEncoder
    head: nn.Linear  # from features of unit length to logits
    classes: list[str]

    def save(self, path: Path, scores: Mapping[str, object]) -> None:
        """Whatever takes a weights file can use the backbone of this one."""
        tensors = {**self.encoder.backbone.net.state_dict(prefix="backbone."), **self.head.state_dict(prefix="head.")}
        description = {"encoder": self.encoder.description(), KEY: {"classes": self.classes, "scores": dict(scores)}}
        write_tensors(path, tensors, description)


def load_classifier(path: Path) -> Classifier:
    description = read_tensors(path, prefix=None)[1] if path.is_file() else {}
    if KEY not in description:
        problem = "is not a classifier" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Make one with `viewmill finetune RUN --data LABELLED --out MODEL`.")
    encoder = load_image_encoder(path)
    with described_by(path):
        classes = TypeAdapter(list[str]).validate_python(description[KEY]["classes"])
    head = nn.Linear(encoder.backbone.width, len(classes))
    load_strictly(head, read_tensors(path, "head.")[0], path)
    return Classifier(encoder, head, classes)
