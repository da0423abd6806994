"""From text to tokens, and from rows of tokens to what an encoder takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.errors import import_extra
from ...common.ragged import EMPTY, Ragged, counting
from ..batch import Samples

TEXTS_AT_ONCE = 10_000


@dataclass(frozen=True)
class Sentences(Samples):
    tokens: Tensor  # (sentences, longest), with the special tokens and padding
    mask: Tensor  # False on padding
    targets: Tensor | None  # the original token where one is to be predicted, and EMPTY elsewhere
    places: Tensor  # of the real tokens, in the flattened `tokens`
    asked: Tensor  # which of the real tokens have targets

    @classmethod
    def of(cls, tokens: Tensor, mask: Tensor, targets: Tensor | None) -> "Sentences":
        places = mask.flatten().nonzero()[:, 0]
        asked = places[:0] if targets is None else (targets.take(places) != EMPTY).nonzero()[:, 0]
        return cls(tokens, mask, targets, places, asked)

    def __len__(self) -> int:
        return len(self.tokens)

    def part(self, start: int, stop: int) -> "Sentences":
        longest = int(self.mask[start:stop].any(0).sum())
        kept = (slice(start, stop), slice(longest))
        targets = None if self.targets is None else self.targets[kept].contiguous()
        return self.of(self.tokens[kept].contiguous(), self.mask[kept].contiguous(), targets)

    @property
    def answers(self) -> Tensor:
        assert self.targets is not None
        return self.targets.take(self.places[self.asked])


class Vocabulary:
    def __init__(self, tokenizer: str, special: dict[str, str], longest: int) -> None:
        """From a `tokenizers` JSON, the special tokens by role, and the most tokens that the encoder takes."""
        self.description: dict[str, Any] = {"tokenizer": tokenizer, "special": special, "longest": longest}
        library = import_extra("tokenizers", "pip install transformers")
        try:
            self.tokenizer = library.Tokenizer.from_str(tokenizer)
        except Exception as error:  # the library has no class of its own for its errors
            raise ValueError(f"the tokenizer cannot be read: {error}") from error
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.longest = longest
        self.size = self.tokenizer.get_vocab_size()
        self.pad = self.tokenizer.token_to_id(special.get("pad_token", "")) or 0
        self.mask: int | None = self.tokenizer.token_to_id(special.get("mask_token", ""))
        example = self.tokenizer.encode("a")
        own = [at for at, sequence in enumerate(example.sequence_ids) if sequence is not None]
        self._opening = example.ids[: own[0]]
        self._closing = example.ids[own[-1] + 1 :]
        if not isinstance(longest, int) or self.room() < 1:
            raise ValueError(f"a limit of {longest!r} tokens leaves no room for text")

    def room(self, tokens: int | None = None) -> int:
        """For ordinary tokens, in an input of at most `tokens`."""
        return min(tokens or self.longest, self.longest) - len(self._opening) - len(self._closing)

    def encode(self, texts: Sequence[str], room: int) -> Ragged:
        """Without the special tokens."""
        parts = (texts[start : start + TEXTS_AT_ONCE] for start in range(0, len(texts), TEXTS_AT_ONCE))
        return Ragged.from_lists(
            each.ids[:room]
            for part in parts
            for each in self.tokenizer.encode_batch_fast(part, add_special_tokens=False)
        )

    def sentences(self, rows: Tensor, targets: Tensor | None = None) -> Sentences:
        """From rows of ordinary tokens that are filled up with EMPTY."""
        ends = (rows != EMPTY).sum(1, keepdim=True) + len(self._opening)
        width = int(ends.max()) + len(self._closing)
        margins = (len(self._opening), width - len(self._opening) - rows.shape[1])
        tokens = F.pad(rows, margins, value=EMPTY)
        for place, token in enumerate(self._opening):
            tokens[:, place] = token
        for place, token in enumerate(self._closing):
            tokens.scatter_(1, ends + place, token)
        mask = counting(tokens.shape[1], tokens) < ends + len(self._closing)
        targets = None if targets is None else F.pad(targets, margins, value=EMPTY)
        return Sentences.of(torch.where(mask, tokens, self.pad), mask, targets)
