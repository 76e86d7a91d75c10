import gc

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
peft = pytest.importorskip("peft")


@pytest.fixture(autouse=True)
def _no_full_collections(monkeypatch):
    """accelerate calls `gc.collect` for each trainer, which takes longer than these tests."""
    monkeypatch.setattr(gc, "collect", lambda *args: 0)


@pytest.fixture
def bert():
    """Builds a tiny BERT: a classifier, or a masked language model, whose embeddings are tied."""

    def build(kind=transformers.BertForSequenceClassification, **options):
        sizes = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 16, "num_labels": 3}
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        return kind(transformers.BertConfig(**sizes | no_dropout | options)).eval()

    return build


@pytest.fixture
def gpt():
    sizes = {"vocab_size": 30, "n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=None)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture
def t5():
    sizes = {"vocab_size": 30, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.fixture
def with_lora():
    def wrap(model, **options):
        options = {"r": 2, "target_modules": ["query", "value"], "task_type": "SEQ_CLS"} | options
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))

    return wrap


@pytest.fixture
def tokens():
    ids = torch.randint(1, 30, (10, 6))
    fields = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return transformers.BatchEncoding(fields, [tokenizers.Encoding()] * 10)
