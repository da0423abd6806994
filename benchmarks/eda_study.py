"""The EDA paper's experiment: its CNN on 500 sentences of SST-2, with and without the edited copies.

The frozen word vectors are the leading principal components of a public encoder's table, in place of GloVe.
"""

import copy
import statistics
from collections.abc import Iterable
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import harness
from viewmill.models.encoders.text import load_text_encoder
from viewmill.pipelines.text import eda
from viewmill.pipelines.text.files import TextFile
from viewmill.pipelines.text.synonyms import open_thesaurus

SENTENCES = 500
HELD_OUT = 50
WIDTH = 100
TOKENS = 50
# As the paper advises for 500 sentences.
ALPHA = 0.05
COPIES = 16
BATCH = 64
PATIENCE = 3
Data = tuple[Tensor, Tensor]


def accuracy(table: Tensor, train: Data, held_out: Data, test: Data) -> float:
    network = nn.Sequential(
        *(nn.Conv1d(WIDTH, 128, 5), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten()),
        *(nn.Linear(128, 20), nn.ReLU(), nn.Linear(20, 2)),
    )
    optimiser = torch.optim.Adam(network.parameters())
    best = (torch.inf, 0, network)
    for epoch in count():
        for rows in torch.randperm(len(train[1])).split(BATCH):
            optimiser.zero_grad()
            F.cross_entropy(network(table[train[0][rows]].mT), train[1][rows]).backward()
            optimiser.step()
        loss = F.cross_entropy(network(table[held_out[0]].mT), held_out[1]).item()
        best = (loss, epoch, copy.deepcopy(network)) if loss < best[0] else best
        if epoch - best[1] >= PATIENCE:
            break
    return 100 * (best[2](table[test[0]].mT).argmax(1) == test[1]).float().mean().item()


def compare(model: str, seeds: Iterable[int]) -> dict[str, float]:
    encoder = load_text_encoder(model)
    thesaurus = open_thesaurus(None)
    stopped = eda.stop_words(harness.shared("text/stopwords.txt"))
    centred = encoder.token_table.detach() - encoder.token_table.detach().mean(0)
    table = centred @ torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -WIDTH:]
    table = F.pad(0.4 * table / table.std(), (0, 0, 0, 1))  # GloVe's scale; the last row is for padding

    def prepared(pairs: list[tuple[str, str]]) -> Data:
        tokens = encoder.vocabulary.encode([text for text, _ in pairs], TOKENS).padded(torch.arange(len(pairs)))
        return F.pad(tokens, (0, TOKENS - tokens.shape[1]), value=-1), torch.tensor([int(each) for _, each in pairs])

    def read(part: str) -> list[tuple[str, str]]:
        sentences, labels = TextFile(harness.shared(f"text/sst2/{part}.tsv.gz")).labelled()
        return list(zip(map(eda.cleaned, sentences), labels, strict=True))

    everything = read("train")
    test = prepared(read("test"))
    scores = {"without": [], "with": []}
    for seed in seeds:
        torch.manual_seed(seed)
        chosen = [everything[row] for row in torch.randperm(len(everything))[:SENTENCES]]
        held_out = prepared(chosen[:HELD_OUT])  # split first, so that no copy leaks
        train = chosen[HELD_OUT:]
        words = eda.Words([text for text, _ in train], thesaurus, stopped, torch.device("cpu"))
        copies = eda.augmented(words, ALPHA, COPIES, seed)
        more = [(text, label) for (_, label), own in zip(train, copies, strict=True) for text in own]
        for name, pairs in (("without", train), ("with", train + more)):
            scores[name].append(accuracy(table, prepared(pairs), held_out, test))
    return {name: statistics.mean(each) for name, each in scores.items()} | {
        f"deviation {name}": statistics.pstdev(each) for name, each in scores.items()
    }
