"""`ELBOTrainer` against `ELBOLoss`."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.huggingface import ELBOTrainer


def arguments(folder="out", **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    sizes = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "max_grad_norm": 0}
    return transformers.TrainingArguments(folder, **quiet | sizes | options)


def rows(tokens, labels):
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens.input_ids, labels, strict=True)]


@pytest.mark.parametrize("task", ["classes", "numbers", "next token"])
def test_an_accumulated_step_is_the_gradient_of_the_elbo(task, bert, gpt, tokens):
    plain, labels, likelihood = {
        "classes": (bert(), torch.arange(10) % 3, bnn.CategoricalLikelihood()),
        "numbers": (bert(), torch.randn(10, 3), bnn.GaussianLikelihood()),
        "next token": (gpt, tokens.input_ids, bnn.CategoricalLikelihood(next_token=True)),
    }[task]
    model = bnn.bayesianize(plain, init_std=1e-9)
    expected = copy.deepcopy(bnn.ELBOLoss(model, likelihood, 10, beta=0.5))
    expected(expected.model(tokens.input_ids), labels).backward()
    options = {"optim": "sgd", "learning_rate": 1, "gradient_accumulation_steps": 3}
    own = likelihood if task == "numbers" else None
    trainer = ELBOTrainer(
        model, arguments(**options), train_dataset=rows(tokens, labels), likelihood=own, beta=0.5
    )
    trainer.train()
    for found, before in zip(trainer.objective.parameters(), expected.parameters(), strict=True):
        assert_close(
            found, before - (0 if before.grad is None else before.grad), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("has_lora", [False, True])
def test_it_resumes_to_the_same_bits(has_lora, bert, with_lora, tokens):
    plain, data = with_lora(bert()) if has_lora else bert(), rows(tokens, torch.randn(10, 3))
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "weight_decay": 0.1}
    options |= {"save_strategy": "epoch", "learning_rate": 0.01, "gradient_checkpointing": True}

    def train(resume=None):
        model, likelihood = bnn.bayesianize(plain, init_std=0.05), bnn.GaussianLikelihood()
        trainer = ELBOTrainer(
            model, arguments(**options), train_dataset=data, likelihood=likelihood
        )
        trainer.train(resume)
        return trainer

    whole, resumed = train(), train("out/checkpoint-2")
    assert_close(resumed.objective.state_dict(), whole.objective.state_dict(), rtol=0, atol=0)
    decaying = whole.get_decay_parameter_names(whole.model)
    assert not any("posterior" in name for name in decaying)
    assert (
        bnn.load("out/checkpoint-4", model=plain).likelihood.noise_std == whole.likelihood.noise_std
    )


def test_it_keeps_the_best_posterior(bert, tokens):
    model, labels = bnn.bayesianize(bert(), init_std=0.01), torch.arange(10) % 3
    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True}
    data = {"train_dataset": rows(tokens, labels), "eval_dataset": rows(tokens, (labels + 1) % 3)}
    trainer = ELBOTrainer(
        model, arguments(num_train_epochs=3, learning_rate=0.05, **options), **data
    )
    trainer.train()
    best = trainer.state.best_model_checkpoint
    assert not best.endswith("-9")
    assert_close(model.state_dict(), bnn.load(best, model=bert()).state_dict())
    assert trainer.predict(data["eval_dataset"]).predictions.shape == (10, 3)


@pytest.mark.parametrize("has_lora", [False, True])
def test_training_without_the_kl_is_warned_of(has_lora, bert, with_lora, tokens, recwarn):
    plain, data = with_lora(bert()) if has_lora else bert(), rows(tokens, torch.arange(10) % 3)
    ELBOTrainer(bnn.bayesianize(plain), arguments(), train_dataset=data).train()
    model = bnn.bayesianize(plain, init_std=0.02)
    bnn.Trainer(model, epochs=1).fit((tokens, torch.arange(10) % 3))
    assert not [warning for warning in recwarn if "without its KL" in str(warning.message)]
    with pytest.warns(bnn.PosteriorWarning, match="ELBOTrainer"):
        transformers.Trainer(bnn.bayesianize(plain), arguments(), train_dataset=data).train()


def test_another_objective_is_refused(bert):
    model = bnn.bayesianize(bert())
    with pytest.raises(bnn.InputError, match="no label smoothing"):
        ELBOTrainer(model, arguments(label_smoothing_factor=0.1), num_data=10)
    with pytest.raises(bnn.InputError, match="pass num_data"):
        ELBOTrainer(model, arguments())


def test_labels_that_would_be_misread_are_refused(gpt, tokens):
    def train(labels, **options):
        data = rows(tokens, labels)
        ELBOTrainer(bnn.bayesianize(gpt), arguments(), train_dataset=data, **options).train()

    unshifted = bnn.CategoricalLikelihood(), lambda x: torch.distributions.Categorical(logits=x)
    for likelihood in unshifted:
        with pytest.raises(bnn.InputError, match="learn to copy"):
            train(tokens.input_ids, likelihood=likelihood)
    with pytest.raises(bnn.InputError, match="shifted already"):
        train(tokens.input_ids.roll(-1, 1))
    train(tokens.input_ids.roll(-1, 1), likelihood=bnn.CategoricalLikelihood())


def test_packed_batches_are_refused(gpt, tokens):
    data = [{"input_ids": ids.tolist()} for ids in tokens.input_ids]
    collate = transformers.DataCollatorWithFlattening()
    with pytest.raises(bnn.InputError, match="not pack"):
        ELBOTrainer(bnn.bayesianize(gpt), arguments(), collate, data).train()


def test_a_regression_head_is_not_read_as_classes(bert, tokens):
    plain, data = bert(problem_type="regression"), (tokens, torch.rand(10, 3))
    model = bnn.bayesianize(plain)
    for call in (
        lambda: bnn.predict(model, tokens),
        lambda: bnn.Trainer(model),
        lambda: bnn.fit_posterior(plain, data),
        lambda: ELBOTrainer(model, arguments(), num_data=10),
    ):
        with pytest.raises(bnn.InputError, match="problem_type is regression"):
            call()


def test_several_labels_are_read_as_such(bert, tokens):
    plain = bert(problem_type="multi_label_classification")
    found = bnn.predict(bnn.bayesianize(plain, init_std=1e-9), tokens)
    assert_close(found.probs, plain(**tokens).logits.sigmoid())


def test_a_loaded_model_goes_on_with_its_likelihood(bert, tokens):
    plain, data = bert(), rows(tokens, torch.randn(10, 3))
    options = {"train_dataset": data, "likelihood": bnn.GaussianLikelihood(0.3)}
    ELBOTrainer(bnn.bayesianize(plain), arguments(), **options).save_model("saved")
    again = ELBOTrainer(bnn.load("saved", model=plain), arguments(), train_dataset=data)
    assert again.likelihood.noise_std.item() == pytest.approx(0.3)


def test_an_encoder_decoder_predicts_from_batches_with_labels(tokens):
    sizes = {"vocab_size": 30, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    plain, labels = transformers.T5ForConditionalGeneration(config).eval(), tokens.input_ids[:, :4]
    loader = torch.utils.data.DataLoader(rows(tokens, labels), 4)
    found = bnn.predict(bnn.bayesianize(plain, init_std=1e-9), loader, num_samples=2)
    expected = plain(tokens.input_ids, labels=labels.contiguous()).logits
    assert_close(found.probs, expected.softmax(-1))
