"""Made-up text, graphs and interactions, and small settings for their methods."""

import random

import torch

from viewmill import api
from viewmill.engine.configure import load_config
from viewmill.engine.loop import Training
from viewmill.engine.recipes import recipe_names

NOUNS = ("cat", "dog", "bird", "horse", "fish", "mouse", "goat", "sheep")
VERBS = ("sees", "follows", "hears", "likes", "fears", "finds")
SYNONYMS = {"big": ["large", "very huge"], "small": ["little", "tiny"], "quick": ["fast"]}
TOKENS = [
    *("[PAD]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "near", ".", ",", "##s", "very", "huge"),
    *(*NOUNS, *VERBS, *SYNONYMS, "large", "little", "tiny", "fast"),
]
_DATA = {
    "simcse-supervised": "triples.csv",
    "graphcl": "shapes",
    "gcc": "edges.csv",
    "gcc-queue": "edges.csv",
    "sgl": "pairs.csv",
    "lightgcn": "pairs.csv",
}
_VARIANTS = {
    "graphcl released": {"views.released": True},
    "sgl nodes": {"views.drop": "nodes"},
    "sgl layers": {"views.drop": "layers"},
}
HELD_METHODS = {name.removesuffix("-base"): {} for name in recipe_names() if name.endswith("-base")} | _VARIANTS


def held_settings(method, root, dropout=True):
    """The recipe, its data, and settings."""
    name = method.split()[0]
    settings = {"batch_size": 16, "precision": "fp32", "monitor.evaluations": 0} | HELD_METHODS[method]
    if name.startswith(("simcse", "clear", "eda")):
        settings |= {"backbone": str(root / ("bert" if dropout else "steady")), "synonyms": root / "synonyms.csv"}
        settings |= {"stop_words": root / "stop.txt"}
    settings |= {"views.steps": 16, "views.positions": 4} if name.startswith("gcc") else {}
    return f"{name}-base", root / _DATA.get(name, "sentences.txt"), settings


def train_held(method, root, out, dropout=True, data=None, **own):
    recipe, usual, settings = held_settings(method, root, dropout)
    return api.train(recipe, data or usual, out, **settings | own)


def open_run(method, root, out, dropout=True, **own):
    """Ready to give batches, outside the loop."""
    recipe, data, settings = held_settings(method, root, dropout)
    run = Training(*load_config(recipe, settings | {"data": data, "out": out} | own))
    run.task.open_loader(out)
    return run


def sentence(generator, noun=None):
    sizes, nouns = generator.choices(list(SYNONYMS), k=2), generator.choices(NOUNS, k=4)
    tail = "".join(f", near a {each}" for each in nouns[2 : generator.randrange(2, 5)])
    return f"The {sizes[0]} {noun or nouns[0]} {generator.choice(VERBS)} a {sizes[1]} {nouns[1]}s{tail}."


def write_model(folder, kind="bert", **options):
    import transformers
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordPiece({token: number for number, token in enumerate(TOKENS)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 4), ("[CLS]", 3))
    special = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 48}
    inner = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 24}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(TOKENS), pad_token_id=0, initializer_range=0.3, **shape | inner | options
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder


def write_tu(folder, graphs, labels, node_labels=None):
    """Each graph is its number of nodes and its edges."""
    folder.mkdir()
    first, edges, owners = 1, [], []
    for number, (nodes, pairs) in enumerate(graphs, 1):
        edges += [f"{first + a}, {first + b}" for pair in pairs for a, b in (pair, pair[::-1])]
        owners, first = owners + [number] * nodes, first + nodes
    parts = {"A": edges, "graph_indicator": owners, "graph_labels": labels, "node_labels": node_labels}
    for name, lines in parts.items():
        if lines:
            (folder / f"SET_{name}.txt").write_text("".join(f"{line}\n" for line in lines))
    return folder


def write_data(root):
    generator = random.Random(0)
    write_model(root / "bert")
    write_model(root / "steady", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    rings_and_stars = [
        (size, [(node, (node + 1) % size) if number % 2 else (0, node) for node in range(1 - number % 2, size)])
        for number, size in enumerate(generator.choices(range(6, 20), k=64))
    ]
    kinds = generator.choices("012", k=sum(size for size, _ in rings_and_stars))
    write_tu(root / "shapes", rings_and_stars, [number % 2 for number in range(64)], kinds)
    hubs = [(f"hub{hub}", f"leaf{leaf}") for leaf in range(60) for hub in generator.sample(range(12), 3)]
    # Two groups of users, each keeping to its own half of the items.
    tastes = {
        f"user {user}": [f"item-{user % 2 * 30 + item}" for item in generator.sample(range(30), 12)]
        for user in range(40)
    }
    files = {
        "sentences.txt": [sentence(generator) for _ in range(96)],
        "triples.csv": [
            "sent0,sent1,hard_neg",
            *(",".join(f'"{sentence(generator)}"' for _ in range(3)) for _ in range(48)),
        ],
        "scored.tsv": [
            f"{sentence(generator)}\t{sentence(generator)}\t{generator.random() * 5:.6f}" for _ in range(30)
        ],
        "labelled.csv": ["text,label", *(f'"{sentence(generator, noun)}",{noun}' for noun in NOUNS[:2] * 60)],
        "synonyms.csv": [",".join([word, *others]) for word, others in SYNONYMS.items()],
        "dyads.csv": ["graph,source,target", "1,a,b", "2,a,b"],
        "stop.txt": ["the", "quick"],
        "edges.csv": ["source,target", *map(",".join, hubs)],
        "roles.csv": [
            "node,label",
            *(f"{name},{name[0]}" for name in sorted({node for pair in hubs for node in pair})),
        ],
        "pairs.csv": ["user_id,item_id", *(f"{user},{item}" for user, items in tastes.items() for item in items[:9])],
        "held-out.csv": [f"{user},{item}" for user, items in tastes.items() for item in items[9:]],
    }
    for name, lines in files.items():
        (root / name).write_text("\n".join(lines) + "\n")
    return root
