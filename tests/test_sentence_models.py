"""sentence-transformers' models give that library's features, coming in and going out."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support import CPU
from viewmill import api
from viewmill.evaluation.export import export
from viewmill.models.encoders.text import load_text_encoder

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat"]
SENTENCES = ["the cat sat on a mat", "dog", "The Dog ran", "a cat ran " * 20]
POOLINGS = ["cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("mean", "cls"), ("max", "mean")]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("bert")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokens), max_position_embeddings=24, initializer_range=0.3, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    return str(folder)


def check_both_ways(model, tmp_path, source=None):
    """From the library to viewmill, to viewmill's own file, and back to the library."""
    expected = model.encode(SENTENCES, convert_to_tensor=True)
    if source is None:
        source = tmp_path / "saved"
        model.save(str(source), create_model_card=False)
    load_text_encoder(source).save(tmp_path / "own.safetensors")
    encoder = load_text_encoder(tmp_path / "own.safetensors")
    assert_close(encoder.encode(SENTENCES, CPU), expected, atol=1e-5, rtol=1e-4)
    export(encoder, "sentence-transformers", tmp_path / "export")
    back = library.SentenceTransformer(str(tmp_path / "export"), device="cpu")
    assert_close(back.encode(SENTENCES, convert_to_tensor=True), expected, atol=1e-5, rtol=1e-4)
    assert_close(load_text_encoder(tmp_path / "export").encode(SENTENCES, CPU), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("pooling", POOLINGS, ids=str)
def test_each_pooling_with_a_dense_layer(bert, tmp_path, pooling):
    pool = modules.Pooling(16, pooling)
    stages = [modules.Transformer(bert), pool, modules.Dense(pool.get_embedding_dimension(), 12)]
    check_both_ways(library.SentenceTransformer(modules=stages, device="cpu"), tmp_path)


def test_every_kind_of_layer_and_the_tokenizers_settings(bert, tmp_path):
    stages = [
        modules.Transformer(bert),
        modules.Pooling(16, "mean"),
        modules.Normalize(),
        modules.Dense(16, 12, bias=False, activation_function=nn.GELU(), use_residual=True),
        modules.Dropout(0.5),
        modules.LayerNorm(12),
        modules.Dense(12, 6, activation_function=None),
        modules.Normalize(),
    ]
    saved = tmp_path / "saved"
    library.SentenceTransformer(modules=stages, device="cpu").save(str(saved), create_model_card=False)
    (saved / "sentence_bert_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    check_both_ways(library.SentenceTransformer(str(saved), device="cpu"), tmp_path, source=saved)


def test_what_cannot_be_read_is_refused_by_name(bert, tmp_path):
    stages = [modules.Transformer(bert), modules.Pooling(16), modules.Dense(16, 4)]
    library.SentenceTransformer(modules=stages, device="cpu").save(str(tmp_path), create_model_card=False)
    for name, change, named in [
        ("2_Dense/config.json", {"activation_function": "my_package.Swish"}, "my_package.Swish"),
        ("config_sentence_transformers.json", {"prompts": {"q": "query: "}, "default_prompt_name": "q"}, "prompt"),
    ]:
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | change))
        with pytest.raises(api.UserError, match=named):
            load_text_encoder(tmp_path)


def test_a_model_from_the_hub(tmp_path):
    import huggingface_hub

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        huggingface_hub.hf_hub_download(name, "modules.json")
        model = library.SentenceTransformer(name, device="cpu")
    except OSError:
        pytest.skip("the hub cannot be reached")
    check_both_ways(model, tmp_path, source=name)
