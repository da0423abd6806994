"""Text encoders: from a run or a public model, in use, and as sentence-transformers loads them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ...common.errors import UserError
from ...common.progress import Progress
from ...pipelines.text.files import TextFile
from ...pipelines.text.vocabulary import Vocabulary
from .. import hugging_face
from ..options import NO_OPTIONS, Options, blaming
from ..text import Pooling, TextBackbone, tanh_layer
from .base import TableEncoder, evaluating, load_strictly, read_weights
from .public import is_public, public_model

TOKENS_PER_BATCH = {"cpu": 2**11, "cuda": 2**15}
LONGEST_NAME = 200  # characters; NumPy gives every name the room of the longest
SPARE_TOKEN = "[unused1]"


@dataclass
class TextEncoder(TableEncoder):
    backbone: TextBackbone
    vocabulary: Vocabulary
    repository: str | None = None  # of the public model, where the weights have just come from one

    def description(self) -> dict[str, Any]:
        return {
            "domain": "text",
            "model": hugging_face.options_of(self.backbone.net.model.config),
            "pooling": self.backbone.pooling,
            "dense": self.has_dense,
            "vocabulary": self.vocabulary.description,
        }

    @property
    def has_dense(self) -> bool:
        return isinstance(self.backbone.net.dense, nn.Sequential)

    def add_dense(self) -> None:
        if not self.has_dense:
            self.backbone.net.dense = tanh_layer(self.backbone.width)

    @property
    def token_table(self) -> Tensor:
        return self.backbone.net.model.get_input_embeddings().weight

    def spare_token(self) -> int:
        """A token that no text gives: one that the vocabulary has in reserve, or a new row of the table."""
        if (token := self.vocabulary.tokenizer.token_to_id(SPARE_TOKEN)) is not None:
            return token
        if len(self.token_table) <= self.vocabulary.size:
            self.backbone.net.model.resize_token_embeddings(self.vocabulary.size + 1, mean_resizing=False)
        return self.vocabulary.size

    def token_head(self) -> tuple[nn.Module, nn.Parameter]:
        """The layers before the table of tokens, and a bias for each token: the public model's, if it has them."""
        tokens, width = self.token_table.shape
        layers: list[nn.Module] = [nn.Linear(self.backbone.width, width), nn.GELU(), nn.LayerNorm(width)]
        bias = torch.zeros(tokens)
        if (
            self.repository
            and type(self.backbone.net.model.config) in hugging_face.library().MODEL_FOR_MASKED_LM_MAPPING
        ):
            whole = hugging_face.library().AutoModelForMaskedLM.from_pretrained(self.repository, use_safetensors=True)
            output, inside = whole.get_output_embeddings(), set(whole.base_model.modules())
            own = [layer for layer in whole.modules() if layer not in inside and layer is not output]
            layers = [next((each for each in own if type(each) is type(new)), new) for new in layers]
            if output.bias is not None:
                bias[: len(output.bias)] = output.bias.detach()
        return nn.Sequential(*layers).float(), nn.Parameter(bias)

    def encode(self, sentences: Sequence[str], device: torch.device) -> Tensor:
        """Each distinct sentence once, longest first, in batches of a like number of tokens."""
        numbers = {sentence: number for number, sentence in enumerate(dict.fromkeys(sentences))}
        tokens, backbone = self.vocabulary.encode(list(numbers), self.vocabulary.room()), self.backbone.to(device)
        features, done = torch.empty(len(numbers), backbone.width, device=device), 0
        on_device = tokens.to(device)
        with evaluating(backbone), Progress("embedding", len(numbers)) as progress:
            for ids in tokens.of_like_length(TOKENS_PER_BATCH[device.type]):
                own = ids.to(device)
                features[own] = backbone(self.vocabulary.sentences(on_device.padded(own))).float()
                progress.update(done := done + len(ids))
        return features if len(numbers) == len(sentences) else features[[numbers[each] for each in sentences]]

    def embed(self, data: Path, device: torch.device) -> tuple[Tensor, list[str]]:
        sentences = TextFile(data).sentences()
        return self.encode(sentences, device), [sentence[:LONGEST_NAME] for sentence in sentences]

    def write_for_sentence_transformers(self, folder: Path) -> None:
        """The files at the top are a plain transformers model too."""
        backbone, vocabulary, width = self.backbone.cpu(), self.vocabulary, self.backbone.width
        backbone.net.model.save_pretrained(folder)
        hugging_face.library().PreTrainedTokenizerFast(
            tokenizer_object=vocabulary.tokenizer,
            model_max_length=vocabulary.longest,
            model_input_names=["input_ids", "attention_mask"],
            **vocabulary.description["special"],
        ).save_pretrained(folder)
        first = backbone.pooling == "first"
        stages: dict[str, Any] = {
            "Transformer": {"max_seq_length": vocabulary.longest, "do_lower_case": False},
            "Pooling": {
                "word_embedding_dimension": width,
                "pooling_mode_cls_token": first,
                "pooling_mode_mean_tokens": not first,
            },
        }
        if self.has_dense:
            tanh = "torch.nn.modules.activation.Tanh"
            stages["Dense"] = {"in_features": width, "out_features": width, "bias": True, "activation_function": tanh}
        modules: list[dict[str, Any]] = []
        for number, (kind, config) in enumerate(stages.items()):
            place = f"{number}_{kind}" if number else ""
            (folder / place).mkdir(exist_ok=True)
            (folder / place / ("config.json" if number else "sentence_bert_config.json")).write_text(json.dumps(config))
            modules.append(
                {"idx": number, "name": str(number), "path": place, "type": f"sentence_transformers.models.{kind}"}
            )
        (folder / "modules.json").write_text(json.dumps(modules, indent=1))
        if self.has_dense:
            save_file(
                backbone.net.dense[0].state_dict(prefix="linear."), folder / modules[-1]["path"] / "model.safetensors"
            )


def load_text_encoder(where: str | Path, pooling: Pooling | None = None, options: Options = NO_OPTIONS) -> TextEncoder:
    """`pooling` replaces a run's. A public model's is that of its sentence-transformers files, or the first token."""
    if is_public(where) or (len(Path(where).parts) == 1 and not Path(where).exists()):
        return _load_public(where, pooling, options)
    tensors, description = read_weights(Path(where).expanduser(), "text")
    with blaming(options, where):
        model = hugging_face.from_options(hugging_face.overridden(description["model"], options))
    backbone = TextBackbone(model, pooling or description["pooling"], description["dense"])
    load_strictly(backbone.net, tensors, where)
    return TextEncoder(backbone, Vocabulary(**description["vocabulary"]))


def _load_public(where: str | Path, pooling: Pooling | None, options: Options) -> TextEncoder:
    with public_model(where, owner="") as public:
        config = public.json("config.json")
        if "vocab_size" not in config or config.get("is_encoder_decoder"):
            raise UserError(f"{where} is not a text encoder, such as BERT or RoBERTa.")
        with blaming(options, where):
            model = hugging_face.from_pretrained(
                public.repository, hugging_face.read_config(public.repository, options)
            )
        tokenizer = hugging_face.library().AutoTokenizer.from_pretrained(public.repository)
        try:
            usual: Pooling = "mean" if public.json("1_Pooling/config.json").get("pooling_mode_mean_tokens") else "first"
        except OSError:
            usual = "first"
    special = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    # RoBERTa's positions start at 2.
    longest = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))
    longest = longest if longest == tokenizer.model_max_length else longest - 2
    vocabulary = Vocabulary(tokenizer.backend_tokenizer.to_str(), special, longest)
    return TextEncoder(TextBackbone(model, pooling or usual, False), vocabulary, public.repository)
