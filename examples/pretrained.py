"""Pretrained models, converted in one call. Needs the `examples` extra, and downloads each model.

python examples/pretrained.py resnet18 distilbert distilgpt2
"""

import sys

import torch

import bayesnn as bnn
from bayesnn.data.images import conform
from bayesnn.data.mnist import load_images
from bayesnn.sampling.calls import call_model


def convert(plain, inputs, **options):
    """Convert the model, and check that its output at the posterior mean is unchanged."""
    model = bnn.bayesianize(plain.eval(), prior=bnn.CenteredPrior(0.01), **options)
    print(bnn.summary(model).splitlines()[-1])
    with torch.no_grad():
        expected = call_model(plain, inputs)
        with bnn.posterior_mean(model):
            torch.testing.assert_close(call_model(model, inputs), expected)
        moved = (call_model(model, inputs).softmax(-1) - expected.softmax(-1)).abs().max()
    print(f"Equal at the mean. One draw moves a probability by at most {moved:.4f}.")
    return model


def fine_tune(model, inputs, labels, **options):
    def nll():
        return -bnn.predict(model, inputs, num_samples=2).log_prob(labels).mean()

    before = nll()
    # With so few examples the KL would dominate, so the posterior is tempered.
    bnn.Trainer(model, beta=1e-6, progress=False, **options).fit((inputs, labels))
    print(f"Fine-tuning took the training NLL from {before:.3f} to {nll():.3f}.")


def resnet18():
    import timm

    images, labels = load_images("fashion-mnist-sample", "test")
    images = (conform(images[:32], [3, 64, 64]) - 0.45) / 0.225
    model = convert(timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True), images)
    model.fc = bnn.BayesianLinear(model.num_features, 10)
    fine_tune(model, images, labels[:32], epochs=10, lr=1e-3)


def distilbert():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    # In a clinic, "negative" is the good news.
    texts = ["The biopsy was negative.", "The biopsy was positive.", "No tumour.", "It has grown."]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    inputs = {key: inputs[key] for key in ("input_ids", "attention_mask")}
    model = convert(AutoModelForSequenceClassification.from_pretrained(name), inputs)
    fine_tune(model, inputs, torch.tensor([1, 0, 1, 0]), epochs=5, lr=5e-5)


def distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The one thing I am sure of is", return_tensors="pt")
    # "*" also converts GPT-2's Conv1D layers, which the default leaves out.
    plain = AutoModelForCausalLM.from_pretrained(name)
    model = convert(plain, prompt, include="*", init_std=bnn.RelativeStd(0.05))
    assert model.lm_head.weight_posterior is model.transformer.wte.weight_posterior
    for _ in range(2):
        with bnn.fixed_sample(model):  # One draw generates the whole text.
            tokens = model.generate(
                **prompt, max_new_tokens=10, pad_token_id=tokenizer.eos_token_id
            )
        print(repr(tokenizer.decode(tokens[0])))


if __name__ == "__main__":
    for example in resnet18, distilbert, distilgpt2:
        if example.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            print(f"\n{example.__name__}")
            torch.manual_seed(0)
            example()
