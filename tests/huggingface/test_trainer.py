"""`ELBOTrainer` against `ELBOLoss`."""

import copy
import functools
import itertools
import pickle

import peft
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
    given = likelihood if task == "numbers" else None
    trainer = ELBOTrainer(
        model, arguments(**options), train_dataset=rows(tokens, labels), likelihood=given, beta=0.5
    )
    trainer.train()
    for after, before in zip(trainer.objective.parameters(), expected.parameters(), strict=True):
        assert_close(
            after, before - (0 if before.grad is None else before.grad), rtol=1e-4, atol=1e-4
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
def test_a_loop_without_the_kl_is_warned_of(has_lora, bert, with_lora, tokens, recwarn):
    plain, labels = with_lora(bert()) if has_lora else bert(), torch.arange(10) % 3
    ELBOTrainer(bnn.bayesianize(plain), arguments(), train_dataset=rows(tokens, labels)).train()
    bnn.Trainer(bnn.bayesianize(plain, init_std=0.02), epochs=1).fit((tokens, labels))
    assert not [warning for warning in recwarn if "without its KL" in str(warning.message)]
    with pytest.warns(bnn.PosteriorWarning, match="without its KL"):
        bnn.bayesianize(plain).train()(**tokens, labels=labels).loss.backward()


class Wrapper(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.embedding, self.head = encoder.get_input_embeddings(), torch.nn.Linear(16, 3)

    def forward(self, input_ids, labels):
        logits = self.head(self.embedding(input_ids).mean(1))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("how", ["whole", "lora", "trained", "pickled", "by hand", "wrapped"])
def test_a_trainer_without_the_kl_is_refused_before_it_updates(how, bert, with_lora, tokens):
    data = rows(tokens, torch.arange(10) % 3)
    if how == "by hand":
        model = bert()
        model.classifier = bnn.BayesianLinear(16, 3)
    else:
        model = bnn.bayesianize({"lora": with_lora, "wrapped": Wrapper}.get(how, copy.copy)(bert()))
    if how == "trained":
        ELBOTrainer(model, arguments(), train_dataset=data).train()
    if how == "pickled":
        model = pickle.loads(pickle.dumps(model))
    bnn.kl_divergence(model)  # Only looked at.
    before = copy.deepcopy(model.state_dict())
    trainer = transformers.Trainer(model, arguments(), train_dataset=data)
    for _ in range(2):
        with pytest.raises(bnn.InputError, match=r"without its KL.*ELBOTrainer"):
            trainer.train()
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert trainer.evaluate(data)["eval_loss"] > 0
    assert trainer.predict(data).predictions.shape == (10, 3)


def test_a_kl_that_a_callback_only_logs_does_not_count(bert, tokens):
    class Logger(transformers.TrainerCallback):
        def on_step_begin(self, *args, model, **kwargs):
            bnn.kl_divergence(model).item()

    data = rows(tokens, torch.arange(10) % 3)
    trainer = transformers.Trainer(
        bnn.bayesianize(bert()), arguments(), train_dataset=data, callbacks=[Logger]
    )
    with pytest.raises(bnn.InputError, match="without its KL"):
        trainer.train()


def test_a_kl_that_the_loss_computes_but_does_not_add_does_not_count(bert, tokens):
    model = bnn.bayesianize(bert())
    criterion, before = bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 10), copy.deepcopy(model)
    trainer = transformers.Trainer(
        model,
        arguments(),
        train_dataset=rows(tokens, torch.arange(10) % 3),
        compute_loss_func=lambda output, labels, **_: criterion.terms(output, labels).nll,
    )
    with pytest.raises(bnn.InputError, match="without its KL"):
        trainer.train()
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("how", ["whole", "lora", "by hand"])
def test_transformers_own_trainer_loads_the_whole_posterior(how, bert, with_lora, tokens):
    start, labels = with_lora(bert()) if how == "lora" else bert(), torch.arange(10) % 3
    if how == "by hand":
        start.classifier = bnn.BayesianLinear(16, 3, init_std=0.05)
    else:
        start = bnn.bayesianize(start, init_std=0.05, include="*lora_*" if how == "lora" else None)

    def train(resume=None, **options):
        model, steps = copy.deepcopy(start), itertools.count()

        def loss(output, labels, **_):
            nll = torch.nn.functional.cross_entropy(output.logits, labels)
            return nll + bnn.kl_divergence(model) / 10

        options |= {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.01}
        transformers.Trainer(
            model,
            arguments(label_names=["labels"], **options),
            train_dataset=rows(tokens, labels),
            eval_dataset=rows(tokens, labels),
            compute_loss_func=loss,
            compute_metrics=lambda _: {"step": next(steps)},
        ).train(resume)
        return model.state_dict()

    assert_close(train(), train("out/checkpoint-2"))
    best = {"load_best_model_at_end": True, "metric_for_best_model": "step"}
    kept = train(eval_strategy="steps", eval_steps=1, greater_is_better=False, **best)
    assert_close(kept, bnn.load("out/checkpoint-1", model=start).state_dict())


def test_a_subclass_without_the_kl_is_refused(t5, tokens):
    options = transformers.Seq2SeqTrainingArguments("out", use_cpu=True, report_to=[])
    data = rows(tokens, tokens.input_ids)
    with pytest.raises(bnn.InputError, match="without its KL"):
        transformers.Seq2SeqTrainer(bnn.bayesianize(t5), options, train_dataset=data).train()


@pytest.mark.filterwarnings("error::bayesnn.PosteriorWarning")
@pytest.mark.parametrize("how", ["optimiser", "loss", "annealed", "frozen"])
def test_a_trainer_that_is_given_the_kl_or_needs_none_trains(how, bert, with_lora, tokens):
    model = bnn.bayesianize(bert(), init_std=0.05)
    model = with_lora(model, task_type=None) if how == "frozen" else model
    criterion = bnn.ELBOLoss(model, bnn.CategoricalLikelihood(), 10)

    def loss(output, labels, **_):
        criterion.beta = trainer.state.global_step / 10 if how == "annealed" else 1
        return criterion(output, labels)

    options = {"compute_loss_func": loss} if how in ("loss", "annealed") else {}
    if how == "optimiser":
        options = {"optimizers": (bnn.ELBOAdam(model, num_data=10), None)}
    data = rows(tokens, torch.arange(10) % 3)
    trainer = transformers.Trainer(
        model, arguments(label_names=["labels"]), train_dataset=data, **options
    )
    assert trainer.train().global_step == 3


PROMPTS = {
    "prompt": peft.PromptTuningConfig,
    "p-tuning": functools.partial(peft.PromptEncoderConfig, encoder_hidden_size=4),
    "prefix": functools.partial(
        peft.PrefixTuningConfig, prefix_projection=True, encoder_hidden_size=4
    ),
}


@pytest.mark.parametrize("task", ["CAUSAL_LM", "TOKEN_CLS", "SEQ_CLS", "SEQ_2_SEQ_LM"])
@pytest.mark.parametrize("kind", PROMPTS)
def test_a_learnt_prompt_has_transformers_own_loss_and_is_saved(kind, task, gpt, bert, t5, tokens):
    base, labels = {
        "CAUSAL_LM": (gpt, tokens.input_ids.clone()),
        "TOKEN_CLS": (bert(transformers.BertForTokenClassification), tokens.input_ids % 3),
        "SEQ_CLS": (bert(), torch.arange(10) % 3),
        "SEQ_2_SEQ_LM": (t5, tokens.input_ids[:, :4].clone()),
    }[task]
    if labels.ndim > 1:
        labels[::2, -1] = -100
    config = PROMPTS[kind](task_type=task, num_virtual_tokens=2)
    plain = peft.get_peft_model(copy.deepcopy(base), config).eval()
    model = bnn.bayesianize(plain, init_std=1e-9)
    trainer = ELBOTrainer(model, arguments(), train_dataset=rows(tokens, labels))

    # peft pads the labels only for a language model.
    is_short = task == "TOKEN_CLS" and kind != "prefix"
    padded = torch.nn.functional.pad(labels, (2, 0), value=-100) if is_short else labels
    # No logit predicts a text's first token, unless a prompt comes before it.
    count = (labels != -100).sum() - 10 * ((task, kind) == ("CAUSAL_LM", "prefix"))
    expected = plain(**tokens, labels=padded).loss * count / 10
    assert_close(trainer.compute_loss(model.eval(), {**tokens, "labels": labels}), expected)
    if task != "SEQ_2_SEQ_LM":
        native = bnn.Trainer(
            copy.deepcopy(model), trainer.likelihood, epochs=1, lr=1e-9, progress=False
        )
        data = dict(tokens), labels
        assert native.fit(data, data)[0]["val_nll"] == pytest.approx(expected.item(), rel=1e-4)
        evidence = bnn.estimate_evidence(model, trainer.likelihood, data, num_samples=2)
        assert evidence.expected_log_likelihood == pytest.approx(-10 * expected.item(), rel=1e-4)

    trainer.train()
    model.save_pretrained("saved")
    loaded = bnn.load("saved", model=base)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(loaded(**tokens, labels=padded).loss, model.eval()(**tokens, labels=padded).loss)


def test_an_adapter_that_was_idle_when_converted_is_refused(bert):
    plain = peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS"))
    plain.add_adapter("second", peft.LoraConfig(task_type="SEQ_CLS"))
    model = bnn.bayesianize(plain)
    model.set_adapter("second")
    with pytest.raises(bnn.InputError, match="set_adapter before bayesianize"):
        ELBOTrainer(model, arguments(), num_data=10)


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
    prediction = bnn.predict(bnn.bayesianize(plain, init_std=1e-9), tokens)
    assert_close(prediction.probs, plain(**tokens).logits.sigmoid())


def test_a_loaded_model_goes_on_with_its_likelihood(bert, tokens):
    plain, data = bert(), rows(tokens, torch.randn(10, 3))
    options = {"train_dataset": data, "likelihood": bnn.GaussianLikelihood(0.3)}
    ELBOTrainer(bnn.bayesianize(plain), arguments(), **options).save_model("saved")
    again = ELBOTrainer(bnn.load("saved", model=plain), arguments(), train_dataset=data)
    assert again.likelihood.noise_std.item() == pytest.approx(0.3)


def test_an_encoder_decoder_predicts_from_batches_with_labels(t5, tokens):
    labels = tokens.input_ids[:, :4]
    loader = torch.utils.data.DataLoader(rows(tokens, labels), 4)
    prediction = bnn.predict(bnn.bayesianize(t5, init_std=1e-9), loader, num_samples=2)
    expected = t5(tokens.input_ids, labels=labels.contiguous()).logits
    assert_close(prediction.probs, expected.softmax(-1))
