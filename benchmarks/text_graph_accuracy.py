"""How well the text, graph and recommendation recipes learn, beside their baselines and the published figures.

Runs are kept in --out, and one that is finished is not repeated.
"""

import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import eda_study
import harness
from viewmill import api
from viewmill.evaluation import table_protocols
from viewmill.pipelines.text.files import TextFile

DISTILBERT = "distilbert/distilbert-base-uncased"
SEEDS = 5
# Case → the published figure, and how its protocol differs from ours.
PUBLISHED = {
    "simcse": "76.85: BERT-base on a million Wikipedia sentences",
    "clear": "none that compares: its 90.5 is Pearson's, after supervised fine-tuning of a model trained from scratch",
    "eda": "78.6 without and 80.7 with: the mean of five data sets, on GloVe vectors",
    "graphcl-MUTAG": "86.80: with the released edits, which differ from the paper's",
    "graphcl-PROTEINS": "74.39: likewise",
    "graphcl-IMDB-BINARY": "71.14: likewise",
    "gcc": "64.8: pretrained on six large graphs, where ours trains on the airports without their labels",
    "gcc-queue": "65.6: likewise",
    "sgl": "0.2427 and 0.1761: settings unknown, and the epoch not chosen on the validation set",
    "lightgcn": "0.2349 and 0.1704: likewise",
}


class Study:
    def __init__(self, out: Path, quick: bool) -> None:
        self.out = out
        self.device = harness.device()
        self.quick = quick
        self.seeds = range(1 if quick else SEEDS)
        self.settings = {"monitor.evaluations": 0}
        self.settings |= {"steps": 5} if quick else {}

    def train(self, recipe: str, name: str, data: Path, **settings: Any) -> str:
        return str(api.train(f"{recipe}-base", data, self.out / name, **self.settings | settings))

    def text(self, recipe: str) -> dict[str, Any]:
        """On the sentences of STS-B's training set that are in neither of the others. The dev set picks the step."""
        train, dev, test = (harness.shared(f"text/stsb/{part}.csv.gz") for part in ("train", "dev", "test"))
        scored = set(TextFile(test).sentences())
        self.out.mkdir(parents=True, exist_ok=True)
        corpus = self.out / "sentences.txt"
        corpus.write_text("\n".join(sentence for sentence in TextFile(train).sentences() if sentence not in scored))
        encoders = {"before": DISTILBERT, "after": self.train(recipe, recipe, corpus, val=dev)}
        results = {when: table_protocols.sts(where, test, self.device) for when, where in encoders.items()}
        scores = {f"spearman {when}": result["spearman"] for when, result in results.items()}
        if recipe == "clear":
            sst = [harness.shared(f"text/sst2/{part}.tsv.gz") for part in ("train", "test")]
            for when, where in encoders.items():
                scores[f"SST-2 probe {when}"] = table_protocols.probe(where, *sst, self.device)["top1"]
        return scores | {"word overlap": results["after"]["word_overlap"]}

    def graphs(self, recipe: str, name: str, seeds: int = SEEDS) -> dict[str, Any]:
        data = harness.shared(f"graphs/{name}")
        results = []
        for seed in self.seeds[:seeds]:
            run = self.train(recipe, f"{recipe}-{name}-{seed}", data, seed=seed)
            results.append(table_protocols.folds(run, data, self.device, seed=seed, keep_repeats=True))  # as published
        by_seed = [result["accuracy"] for result in results]
        return {
            "accuracy": statistics.mean(by_seed),
            "deviation": statistics.pstdev(by_seed),
            "untrained": statistics.mean(result["untrained"]["accuracy"] for result in results),
            "degree": statistics.mean(result["degree"]["accuracy"] for result in results),
        }

    def interactions(self, recipe: str) -> dict[str, Any]:
        train, val, test = (harness.shared(f"interactions/lastfm/{part}.txt.gz") for part in ("train", "valid", "test"))
        run = self.train(recipe, recipe, train, val=val)
        record = json.loads(Path(run, "run.json").read_text())
        chosen = {"validation recall": record["scores"]["recall"], "best step": record["best_step"]}
        return table_protocols.rank(run, test, self.device) | chosen

    def cases(self) -> dict[str, Any]:
        return {
            **{recipe: partial(self.text, recipe) for recipe in ("simcse", "clear")},
            "eda": partial(eda_study.compare, DISTILBERT, self.seeds),
            **{
                f"graphcl-{name}": partial(self.graphs, "graphcl", name)
                for name in ("MUTAG", "PROTEINS", "IMDB-BINARY")
            },
            "gcc": partial(self.graphs, "gcc", "usa-airports", seeds=3),
            "gcc-queue": partial(self.graphs, "gcc-queue", "usa-airports", seeds=1),
            **{recipe: partial(self.interactions, recipe) for recipe in ("sgl", "lightgcn")},
        }


def main() -> None:
    parser = harness.parser(__doc__, PUBLISHED)
    parser.add_argument("--out", type=Path, help="default: runs/accuracy")
    options = parser.parse_args()
    out = options.out or Path("runs", "accuracy-quick" if options.quick else "accuracy")
    cases = Study(out, options.quick).cases()
    chosen = options.cases or (["graphcl-MUTAG", "gcc", "sgl"] if options.quick else cases)
    harness.report_scores({case: cases[case]() | {"published": PUBLISHED[case]} for case in chosen}, options.json)


if __name__ == "__main__":
    main()
