"""Text encoders: from a run or a public model, in use, and as sentence-transformers loads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.errors import UserError
from ...common.progress import Progress, say
from ...pipelines.text.files import TextFile
from ...pipelines.text.vocabulary import Vocabulary
from .. import hugging_face
from ..options import NO_OPTIONS, Options, blaming
from ..sentence_layers import TANH, tanh_layer
from ..text import Pooling, TextBackbone
from ..unused import has_unused_parameters, without_saved_tensors
from .base import TableEncoder, described_by, evaluating, load_strictly, read_weights
from .public import is_public, is_text_config, public_model
from .sentence_transformers import Modules, read_modules, write_modules

TOKENS_PER_BATCH = {"cpu": 2**11, "cuda": 2**15}
LONGEST_NAME = 200  # characters; NumPy gives every name the room of the longest
SPARE_TOKEN = "[unused1]"


@dataclass
class TextEncoder(TableEncoder):
    backbone: TextBackbone
    vocabulary: Vocabulary
    repository: str | None = None  # of the public model, where the weights have just come from one
    normalised: bool = False  # whether `encode` gives unit vectors

    def description(self) -> dict[str, Any]:
        return {
            "domain": "text",
            "model": hugging_face.options_of(self.backbone.net.model.config),
            "pooling": self.backbone.pooling,
            "layers": self.backbone.layer_configs,
            "dense": self.backbone.has_dense,
            "normalised": self.normalised,
            "vocabulary": self.vocabulary.description,
        }

    def add_dense(self) -> None:
        """End the backbone with a tanh layer, unless it ends with one already."""
        last = self.backbone.layer_configs[-1:]
        if not (self.backbone.has_dense or any(layer.get("activation_function") == TANH for layer in last)):
            self.backbone.net.dense = tanh_layer(self.backbone.width)

    def checked(self) -> "TextEncoder":
        """Run one sentence, to find the parameters that it does not reach."""
        rows = self.vocabulary.encode(["a"], 1).padded(torch.tensor([0]))
        with evaluating(self.backbone), without_saved_tensors():
            pooled = self.backbone(self.vocabulary.sentences(rows))
        self.backbone.has_unused_parameters = has_unused_parameters(self.backbone, [pooled])
        return self

    @property
    def token_table(self) -> Tensor:
        return self.backbone.net.model.get_input_embeddings().weight

    def spare_token(self) -> int:
        """A token that no text gives: one that the vocabulary has in reserve, or a new row of the table."""
        token = self.vocabulary.tokenizer.token_to_id(SPARE_TOKEN)
        if token is not None:
            return token
        if len(self.token_table) <= self.vocabulary.size:
            self.backbone.net.model.resize_token_embeddings(self.vocabulary.size + 1, mean_resizing=False)
        return self.vocabulary.size

    def token_head(self) -> tuple[nn.Module, nn.Parameter]:
        """The layers before the table of tokens, and a bias for each token: the public model's, if it has them."""
        tokens, width = self.token_table.shape
        layers: list[nn.Module] = [nn.Linear(self.backbone.token_width, width), nn.GELU(), nn.LayerNorm(width)]
        bias = torch.zeros(tokens)
        transformers = hugging_face.library()
        has_head = type(self.backbone.net.model.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if self.repository and has_head:
            whole = transformers.AutoModelForMaskedLM.from_pretrained(self.repository, use_safetensors=True)
            output = whole.get_output_embeddings()
            inside = set(whole.base_model.modules())
            own = [layer for layer in whole.modules() if layer not in inside and layer is not output]
            layers = [next((each for each in own if type(each) is type(new)), new) for new in layers]
            if output.bias is not None:
                bias[: len(output.bias)] = output.bias.detach()
        return nn.Sequential(*layers).float(), nn.Parameter(bias)

    def encode(self, sentences: Sequence[str], device: torch.device) -> Tensor:
        """Each distinct sentence once, longest first, in batches of a like number of tokens."""
        numbers = {sentence: number for number, sentence in enumerate(dict.fromkeys(sentences))}
        tokens = self.vocabulary.encode(list(numbers), self.vocabulary.room())
        backbone = self.backbone.to(device)
        features = torch.empty(len(numbers), backbone.width, device=device)
        done = 0
        on_device = tokens.to(device)
        with evaluating(backbone), Progress("embedding", len(numbers)) as progress:
            for ids in tokens.of_like_length(TOKENS_PER_BATCH[device.type]):
                own = ids.to(device)
                features[own] = backbone(self.vocabulary.sentences(on_device.padded(own))).float()
                done += len(ids)
                progress.update(done)
        if self.normalised:
            F.normalize(features, out=features)
        return features if len(numbers) == len(sentences) else features[[numbers[each] for each in sentences]]

    def embed(self, data: Path, device: torch.device) -> tuple[Tensor, list[str]]:
        file = TextFile(data)
        say(file.table.account.describe("rows"))
        sentences = file.sentences()
        return self.encode(sentences, device), [sentence[:LONGEST_NAME] for sentence in sentences]

    def write_for_sentence_transformers(self, folder: Path) -> None:
        """The files at the top are a plain transformers model too."""
        vocabulary = self.vocabulary
        self.backbone.cpu().net.model.save_pretrained(folder)
        hugging_face.library().PreTrainedTokenizerFast(
            tokenizer_object=vocabulary.tokenizer,
            model_max_length=vocabulary.longest,
            model_input_names=["input_ids", "attention_mask"],
            **vocabulary.description["special"],
        ).save_pretrained(folder)
        write_modules(folder, self.backbone, vocabulary.longest, self.normalised)


def load_text_encoder(where: str | Path, pooling: Pooling | None = None, options: Options = NO_OPTIONS) -> TextEncoder:
    """`pooling` replaces a run's. A public model's is that of its sentence-transformers files, or the first token."""
    if is_public(where) or (len(Path(where).parts) == 1 and not Path(where).exists()):
        return _load_public(where, pooling, options)
    tensors, description = read_weights(Path(where).expanduser(), "text")
    with described_by(where):
        with blaming(options, where):
            model = hugging_face.from_options(hugging_face.overridden(description["model"], options))
        layers = description.get("layers", ())
        backbone = TextBackbone(model, pooling or description["pooling"], description["dense"], layers)
        load_strictly(backbone.net, tensors, where)
        vocabulary = Vocabulary(**description["vocabulary"])
        return TextEncoder(backbone, vocabulary, normalised=description.get("normalised", False)).checked()


def _load_public(where: str | Path, pooling: Pooling | None, options: Options) -> TextEncoder:
    with public_model(where, owner="") as public:
        config = public.json("config.json")
        if not is_text_config(config) or config.get("is_encoder_decoder"):
            raise UserError(f"{where} is a {config.get('model_type', 'timm')} model, not a text encoder such as BERT.")
        modules = read_modules(public)
        with blaming(options, where):
            config = hugging_face.read_config(public.repository, options)
            model = hugging_face.from_pretrained(public.repository, config)
        backbone = TextBackbone(model, pooling or modules.pooling, False, modules.layers)
        for layer, weights in zip(backbone.net.layers, modules.weights, strict=True):
            load_strictly(layer, weights, where)
        vocabulary = _vocabulary(public.repository, config, modules)
        return TextEncoder(backbone, vocabulary, public.repository, modules.normalised).checked()


def _vocabulary(repository: str, config: dict[str, Any], modules: Modules) -> Vocabulary:
    from tokenizers import normalizers

    tokenizer = hugging_face.library().AutoTokenizer.from_pretrained(repository, trust_remote_code=False)
    backend = tokenizer.backend_tokenizer
    if modules.lower_case:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    special = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    longest = modules.longest or tokenizer.model_max_length
    positions = config.get("max_position_embeddings", 512)
    if longest > positions:
        longest = positions - 2  # RoBERTa's positions start at 2
    return Vocabulary(backend.to_str(), special, longest)
