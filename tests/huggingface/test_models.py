"""Converted transformers and peft models: saving, merging, and their everyday methods."""

import copy
import os
import pickle
import re
import runpy
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import bayesnn as bnn
from tests.helpers import ROOT


def at_means(model, tokens):
    with bnn.posterior_mean(model), torch.no_grad():
        output = model.eval()(**tokens)
    return getattr(output, "logits", output)


def assert_same_posterior(actual, expected):
    assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_close(bnn.kl_divergence(actual), bnn.kl_divergence(expected))


@pytest.mark.parametrize("how", ["every layer", "the head", "tied", "last layer", "linearised"])
def test_save_pretrained_gives_the_means_and_load_the_posterior(how, bert, tokens):
    kind = (
        transformers.BertForMaskedLM
        if how == "tied"
        else transformers.BertForSequenceClassification
    )
    if how in ("last layer", "linearised"):
        include = None if how == "last layer" else ["*.query", "classifier"]
        model = bnn.fit_posterior(bert(), (tokens, torch.arange(10) % 3), include=include)
    else:
        include = "classifier" if how == "the head" else None
        model = bnn.bayesianize(
            bert(kind), init_std=0.1, prior=bnn.CenteredPrior(), include=include
        )
    model.save_pretrained("saved", max_shard_size="20KB" if how == "the head" else "1GB")
    plain, info = kind.from_pretrained("saved", output_loading_info=True)
    assert not any(info.values())
    assert plain.config.architectures == [kind.__name__]
    assert_close(plain(**tokens).logits, at_means(model, tokens))
    for given in plain, bert(kind):
        assert_same_posterior(loaded := bnn.load("saved", model=given), model)
    if how == "tied":
        assert plain.get_input_embeddings().weight is plain.get_output_embeddings().weight
        ends = loaded.get_input_embeddings(), loaded.get_output_embeddings()
        assert ends[0].weight_posterior is ends[1].weight_posterior


def test_a_posterior_that_other_weights_have_replaced_is_refused(bert):
    bnn.bayesianize(bert()).save_pretrained("saved")
    bert().save_pretrained("saved")
    with pytest.raises(bnn.InputError, match="has changed since"):
        bnn.load("saved", model=bert())


def test_adapters_are_saved_and_checkpointed_without_their_backbone(bert, with_lora, tokens):
    base = bert(vocab_size=10_000)
    model = bnn.bayesianize(with_lora(copy.deepcopy(base)), init_std=0.1)
    bnn.Trainer(model, epochs=1, out="run").fit((tokens, torch.arange(10) % 3))
    model.save_pretrained("saved")
    sizes = [path.stat().st_size for path in Path().rglob("*.safetensors")]
    assert sum(sizes) < base.get_input_embeddings().weight.nbytes / 10
    plain = peft.PeftModel.from_pretrained(copy.deepcopy(base), "saved")
    assert_close(plain(**tokens).logits, at_means(model, tokens))
    fresh = with_lora(copy.deepcopy(base))
    for folder, given in ("saved", base), ("saved", plain), ("saved", fresh), ("run", fresh):
        assert_same_posterior(bnn.load(folder, model=given), model)
    with pytest.raises(bnn.InputError, match="leaves out the frozen"):
        bnn.load("saved", model=bert(vocab_size=10_000))


@pytest.mark.parametrize("is_wrapped", [True, False], ids=["PeftModel", "add_adapter"])
@pytest.mark.parametrize("first", ["default", "first"])
@pytest.mark.parametrize("active", [0, 1])
def test_two_adapters_are_saved_with_the_one_in_use(active, first, is_wrapped, bert, tokens):
    base, names = bert(), [first, "second"]
    options = {"init_lora_weights": False, "task_type": "SEQ_CLS" if is_wrapped else None}
    configs = [peft.LoraConfig(r=rank, **options) for rank in (2, 3)]
    plain = copy.deepcopy(base)
    if is_wrapped:
        plain = peft.get_peft_model(plain, configs[0], first)
        plain.add_adapter("second", configs[1])
    else:
        for config, name in zip(configs, names, strict=True):
            plain.add_adapter(config, name)
    plain.set_adapter(names[active])
    model = bnn.bayesianize(plain, init_std=0.1)
    model.save_pretrained("saved")
    plain.set_adapter(names[1 - active])
    for given in base, plain:
        assert_same_posterior(loaded := bnn.load("saved", model=given), model)
        assert_close(at_means(loaded, tokens), at_means(model, tokens))
    loaded.set_adapter(names[1 - active])
    assert_close(at_means(loaded, tokens), at_means(plain, tokens))


def test_some_adapters_can_be_used_or_saved(bert, with_lora, tokens):
    base = bert()
    plain = with_lora(copy.deepcopy(base), task_type=None)
    plain.add_adapter("second", peft.LoraConfig(init_lora_weights=False))
    plain.base_model.set_adapter(["default", "second"])
    model = bnn.bayesianize(plain, init_std=0.1)
    model.save_pretrained("both")
    assert_close(at_means(bnn.load("both", model=base), tokens), at_means(model, tokens))
    model.save_pretrained("one", selected_adapters=["second"])
    loaded = bnn.load("one", model=base)
    assert list(loaded.peft_config) == ["second"]
    assert model.active_adapters == ["default", "second"]
    model.set_adapter("second")
    assert_close(at_means(loaded, tokens), at_means(model, tokens))

    shutil.copy("both/adapter_model.safetensors", "both/second")
    with pytest.raises(bnn.InputError, match="has changed since"):
        bnn.load("both", model=base)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["LoRA", "DoRA"])
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("is_base_bayesian", [False, True])
def test_merging_takes_the_means(is_base_bayesian, safe_merge, options, bert, with_lora, tokens):
    if is_base_bayesian:
        model = with_lora(bnn.bayesianize(bert(), init_std=0.1), **options)
    else:
        model = bnn.bayesianize(with_lora(bert(), **options), init_std=0.1)
    expected = at_means(model, tokens)
    model.merge_adapter(safe_merge=safe_merge)
    model.unmerge_adapter()
    assert_close(at_means(model, tokens), expected, rtol=0, atol=1e-4)
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert_close(at_means(merged, tokens), expected, rtol=0, atol=1e-4)
    merged.save_pretrained("saved")
    assert_close(
        at_means(type(merged).from_pretrained("saved"), tokens), expected, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["LoRA", "DoRA"])
def test_merging_into_a_layer_placed_by_hand_takes_the_means(options, with_lora):
    base, x = torch.nn.Sequential(bnn.BayesianLinear(4, 3, init_std=0.1)), torch.randn(5, 4)
    model = with_lora(base, target_modules=["0"], task_type=None, **options)
    with bnn.posterior_mean(model):
        expected = model(x)
    with bnn.fixed_sample(model):
        merged = model.merge_and_unload(safe_merge=True)
    assert_close(bnn.to_deterministic(merged)(x), expected)


def test_a_copy_saves_itself_and_a_plain_one_needs_no_bayesnn(bert, with_lora):
    model = bnn.bayesianize(bert())
    for clone in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        torch.nn.init.zeros_(clone.classifier.weight)
        clone.save_pretrained("saved")
        assert not type(clone).from_pretrained("saved").classifier.weight.any()
    merged = bnn.bayesianize(with_lora(bert()), include="*lora_*").merge_and_unload()
    for plain in bnn.to_deterministic(model), merged:
        assert b"bayesnn" not in pickle.dumps(plain)


def test_generate_keeps_one_draw_for_the_whole_text(gpt):
    model, prompt = bnn.bayesianize(gpt, init_std=0.3, include="*"), torch.tensor([[1, 2]])
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    torch.manual_seed(1)
    generated = model.generate(prompt, **options)
    torch.manual_seed(1)
    with bnn.fixed_sample(model):
        expected = model(generated.sequences).logits[:, 1:-1]
    assert_close(torch.stack(generated.logits, 1), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("meet", ["loss", "optimiser", "kl"])
def test_layers_placed_by_hand_are_saved_and_generate_with_one_draw(meet, gpt):
    gpt.config.tie_word_embeddings = False
    gpt.lm_head, prompt = bnn.BayesianLinear(8, 30, bias=False, init_std=0.3), torch.tensor([[1]])
    if meet == "loss":
        bnn.ELBOLoss(gpt, bnn.CategoricalLikelihood(next_token=True), 10)
    elif meet == "optimiser":
        bnn.ELBOAdam(gpt, num_data=10)
    else:
        bnn.kl_divergence(gpt)
    torch.manual_seed(1)
    made = gpt.generate(prompt, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    torch.manual_seed(1)
    with bnn.fixed_sample(gpt):
        expected = gpt(made.sequences).logits[:, :-1]
    assert_close(torch.stack(made.logits, 1), expected, rtol=0, atol=1e-4)
    gpt.save_pretrained("saved")
    plain = type(gpt).from_pretrained("saved")
    assert_close(plain.lm_head.weight, gpt.lm_head.weight_posterior.mean)
    assert_same_posterior(bnn.load("saved", model=plain), gpt)


def test_a_head_of_another_shape_is_saved_whole(bert):
    def build():
        model = bert()
        model.classifier = torch.nn.Sequential(torch.nn.Linear(16, 4), bnn.BayesianLinear(4, 3))
        return model

    bnn.ELBOLoss(model := build(), bnn.CategoricalLikelihood(), 10)
    model.save_pretrained("saved")
    assert_same_posterior(bnn.load("saved", model=build()), model)


def test_a_layer_with_no_plain_form_is_saved_as_its_state_dict(bert):
    class Doubled(bnn.BayesianLinear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = bert()
    model.classifier = Doubled(16, 3)
    bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 10)
    model.save_pretrained("saved")
    assert_close(load_file("saved/model.safetensors"), dict(model.state_dict()))


def test_everyday_methods_work_or_name_the_fix(gpt, bert, with_lora, tokens):
    model = bnn.bayesianize(gpt)
    model.tie_weights()
    assert model.lm_head.weight_posterior is model.transformer.wte.weight_posterior
    with pytest.raises(bnn.InputError, match="resize before bayesianize"):
        model.resize_token_embeddings(40)
    assert (
        bnn.bayesianize(bert(), include="classifier").resize_token_embeddings(40).num_embeddings
        == 40
    )

    model = bnn.bayesianize(with_lora(bert()), init_std=0.1)
    with model.disable_adapter():
        assert torch.equal(model(**tokens).logits, model(**tokens).logits)
    assert bnn.predict(model, tokens).epistemic.min() > 0
    assert_close(bnn.Predictor(model, num_samples=2)(tokens).probs.sum(1), torch.ones(10))

    model = bnn.bayesianize(with_lora(bert(), task_type=None), init_std=0.1)
    expected = at_means(model, tokens)
    model.add_weighted_adapter(["default"], [1.0], "copy", combination_type="cat")
    model.set_adapter("copy")
    assert_close(model(**tokens).logits, expected)


def test_push_to_hub_uploads_the_posterior_too(bert, monkeypatch):
    def commit(operations, **_):
        for file in operations:
            Path("clone", file.path_in_repo).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.path_or_fileobj, Path("clone", file.path_in_repo))

    api = Mock(create_commit=commit)
    monkeypatch.setattr(transformers.utils.hub, "hf_api", lambda: api)
    monkeypatch.setattr(transformers.utils.hub, "create_and_tag_model_card", Mock())
    model = bnn.bayesianize(bert())
    model.push_to_hub("me/mine")
    assert_same_posterior(bnn.load("clone", model=bert()), model)


def test_the_example_prints_both_models_scores(bert, monkeypatch, capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "who", "where", "is", "it"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("tiny")
    bert(transformers.BertModel).save_pretrained("tiny")
    lines = [f"{word} is {'it ' * count},{word}" for word in words[5:7] for count in range(20)]
    Path("questions.csv").write_text("\n".join(["text,label", *lines]))
    monkeypatch.setattr(sys, "argv", ["text_lora.py", "questions.csv", "--model=tiny"])
    runpy.run_path(str(ROOT / "examples/text_lora.py"), run_name="__main__")
    labels = re.findall(r"(Plain|Bayesian) LoRA.* NLL \d\.\d+", capsys.readouterr().out)
    assert labels == ["Plain", "Bayesian"]


def test_a_real_pretrained_model():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    if os.environ["BAYESNN_OFFLINE"] == "1" and not os.environ.get("BAYESNN_TEST_HUB"):
        pytest.skip(f"downloads {name}; set BAYESNN_TEST_HUB=1 where there is a network")
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(["Who wrote it?", "How far away is it?"], padding=True, return_tensors="pt")
    adapted = peft.get_peft_model(copy.deepcopy(plain), peft.LoraConfig(task_type="SEQ_CLS"))
    model = bnn.bayesianize(adapted, init_std=0.01)
    bnn.Trainer(model, epochs=3, lr=0.01).fit((tokens, torch.arange(2)))
    model.save_pretrained("adapter")
    assert_same_posterior(bnn.load("adapter", model=plain), model)
    assert bnn.predict(model, tokens).probs.argmax(1).tolist() == [0, 1]
    expected = at_means(model, tokens)
    model.merge_and_unload().save_pretrained("merged")
    assert_close(
        at_means(type(plain).from_pretrained("merged"), tokens), expected, rtol=0, atol=1e-4
    )
