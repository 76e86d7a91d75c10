"""When the result is linearised, and that every way to use it then is."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

import bayesnn as bnn
from bayesnn.layers.linearized import Linearized
from tests.helpers import blobs
from tests.laplace.zoo import ZOO, Net, Swish

pytestmark = pytest.mark.filterwarnings("ignore::bayesnn.PosteriorWarning")


def written_through_a_view(h):
    h[:, :1].tanh_()
    return h


LINEAR = {
    "scaled far from zero": lambda h: 1e6 + h / 3,
    "rounded to bfloat16": lambda h: h.bfloat16().float(),
    "masked": lambda h: h.masked_fill(torch.arange(3) == 2, -torch.inf),
    "resized": lambda h: F.avg_pool1d(F.interpolate(h[None], scale_factor=2, mode="linear"), 2)[0],
    "normalised by statistics": lambda h: F.batch_norm(h, torch.zeros(3), torch.ones(3)),
    "beside its own loss": lambda h: {"loss": h.logsumexp(1), "logits": torch.ones_like(h) * h},
}
NONLINEAR = {
    "nearly linear": lambda h: 1e6 * (1e-6 * h).tanh(),
    "tiny beside an offset": lambda h: 1e6 + h.tanh(),
    "clamped far away": lambda h: h.clamp(-1e6, 1e6),
    "a product": lambda h: h * h.flip(1),
    "a quotient": lambda h: h / (h + 1e3),
    "a choice": lambda h: h.where(h > 0, 0),
    "in place": written_through_a_view,
}


@pytest.mark.parametrize("name", LINEAR | NONLINEAR)
def test_the_operators_after_a_layer_decide_whether_it_is_linearised(name):
    tail, x = (LINEAR | NONLINEAR)[name], blobs()[0]
    model = bnn.fit_posterior(Net(lambda net, x: tail(net.head(x))), (x, torch.arange(64) % 2))
    assert isinstance(model, Linearized) == (name in NONLINEAR)


class WithMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 3)

    def forward(self, x):
        return {"logits": self.score(x)}

    def encode(self, x):
        return self.body(x)

    def score(self, x):
        return self.head(self.encode(x))

    def probabilities(self, x):
        return self(x)["logits"].softmax(1)

    def halved(self, x):
        x /= 2
        return self.forward(x)["logits"]

    def label(self, x):
        return self.head(self.body(x)).argmax(1)

    @torch.inference_mode()
    def serve(self, x):
        return self.head(self.body(x))


def test_a_models_methods_agree_with_calling_it():
    (x, y), plain = blobs(), WithMethods()
    model = pickle.loads(pickle.dumps(bnn.fit_posterior(plain, (x, y), include="*")))
    with bnn.fixed_sample(model):
        assert_close(model.halved(written := x.clone()), model(x / 2))
        assert_close(written, x / 2)
        assert_close(model.probabilities(x), model(x).softmax(1))
    for unlinearised in model.body, model.score, model.label, model.serve:
        with pytest.raises(bnn.InputError, match="outside its linearisation"):
            unlinearised(x)
    with bnn.posterior_mean(model):
        assert_close((model.body(x), model.label(x)), (plain.body(x), plain.label(x)))


def test_recurrent_layers_do_without_cudnn_and_without_a_forward_derivative():
    plain, shape = ZOO["lstm"]()
    data = torch.randn(12, *shape), torch.arange(12) % 3
    expected = bnn.fit_posterior(plain, data, include="*")

    def as_on_cuda(module, args, output):
        if output[0].requires_grad:
            assert not torch.backends.cudnn.enabled
        if forward_ad.unpack_dual(args[0]).tangent is not None:
            raise NotImplementedError("Trying to use forward AD with _thnn_fused_lstm_cell")

    plain.rnn.register_forward_hook(as_on_cuda)
    probs = []
    for model in expected, bnn.fit_posterior(plain, data, include="*"):
        torch.manual_seed(1)
        probs.append(bnn.predict(model, data[0], num_samples=4).probs)
    assert_close(*probs)


@pytest.mark.parametrize("include", [None, "*"])
def test_accelerates_mixed_precision_is_taken_off_the_copy(include):
    accelerate = pytest.importorskip("accelerate")
    data, plain = blobs(), WithMethods()
    accelerate.state.AcceleratorState._reset_state(True)  # An earlier Trainer may have set it.
    try:
        prepared = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(
            copy.deepcopy(plain)
        )
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    actual, expected = (
        bnn.fit_posterior(each, data, include=include) for each in (prepared, plain)
    )
    assert_close(pickle.loads(pickle.dumps(actual)).state_dict(), expected.state_dict())
    assert "forward" in vars(prepared)


def llama(subclass=lambda base: base):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.3)
    model = subclass(transformers.LlamaForCausalLM)(config)
    model.generation_config.eos_token_id = None
    return model


def fitted_to_tokens(plain):
    tokens, likelihood = torch.randint(3, 20, (8, 4)), bnn.CategoricalLikelihood(next_token=True)
    return bnn.fit_posterior(plain, (tokens, tokens), likelihood, include="*").eval(), tokens


def assert_generates_from_its_logits(model, generate, tokens):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with bnn.fixed_sample(model), torch.inference_mode():
        generated = generate(input_ids=tokens, **options)
        expected = model(generated.sequences[:, :-1])[:, -3:]
    assert_close(torch.stack(generated.logits, 1), expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(generated.sequences[:, -3:], expected.argmax(-1))


@pytest.mark.parametrize("adapters", [None, {}, {"task_type": "CAUSAL_LM"}])
def test_generate_chooses_from_the_logits_of_a_call(adapters):
    plain, peft = llama(), pytest.importorskip("peft")
    if adapters is not None:
        plain = peft.get_peft_model(plain, peft.LoraConfig(init_lora_weights=False, **adapters))
    model, tokens = fitted_to_tokens(plain)
    assert_generates_from_its_logits(model, model.generate, tokens)


class Chat(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = llama()

    def forward(self, tokens):
        return self.lm(tokens).logits

    def reply(self, **options):
        return self.lm.generate(**options)

    @torch.inference_mode()
    def generate(self, input_ids, by_hand=False, **options):
        if by_hand:
            return self.lm.lm_head(self.lm.model(input_ids).last_hidden_state).argmax(-1)
        return self.reply(input_ids=input_ids, **options)


def test_a_wrapper_may_call_generate_but_not_the_layers():
    model, tokens = fitted_to_tokens(Chat())
    model = pickle.loads(pickle.dumps(model))
    for method in model.reply, model.generate:
        assert_generates_from_its_logits(model, method, tokens)
    for unlinearised in model.lm.generate, partial(model.generate, by_hand=True):
        with pytest.raises(bnn.InputError, match="outside its linearisation"):
            unlinearised(tokens, max_new_tokens=1)
    assert b"bayesnn" not in pickle.dumps(bnn.to_deterministic(model))


def test_a_subclass_may_extend_generate_and_its_cache_keeps_the_draw():
    def extended(base):
        class Extended(base):
            def generate(self, **options):
                return super().generate(use_cache=True, **options)

        return Extended

    model, tokens = fitted_to_tokens(llama(extended))
    assert_generates_from_its_logits(model, model.generate, tokens)


def test_a_backward_that_cannot_be_differentiated_is_refused():
    class Once(Swish):
        backward = staticmethod(once_differentiable(Swish.backward))

    plain = Net(lambda net, x: net.head((h := net.a(x)) + Once.apply(h)))
    with pytest.raises(bnn.InputError, match="gives another derivative"):
        bnn.fit_posterior(plain, blobs(), include="*")


def test_a_burn_in_under_no_grad_is_refused_and_a_detached_one_is_not():
    def burn_in(net, x, detach=False):
        with torch.set_grad_enabled(detach and torch.is_grad_enabled()):
            state = net.a(x).tanh()
        return net.head(net.a(x + (state.detach() if detach else state)).tanh())

    with pytest.raises(bnn.InputError, match="a part runs under no_grad"):
        bnn.fit_posterior(Net(burn_in), blobs(), include="*")
    assert isinstance(bnn.fit_posterior(Net(burn_in), blobs()), Net)
    detached = Net(partial(burn_in, detach=True))
    assert isinstance(bnn.fit_posterior(detached, blobs(), include="*"), Linearized)


def in_place_with_noise(net, x):
    h = net.a(x)
    h += net.b(h).tanh()
    return net.head(F.dropout(h))


def with_a_running_mean(net, x):
    net.centre = getattr(net, "centre", 0) / 2 + 1
    return net.head(net.a(x - net.centre).tanh())


@pytest.mark.parametrize("function", [in_place_with_noise, with_a_running_mean])
def test_a_model_whose_calls_differ_is_linearised(function):
    assert isinstance(bnn.fit_posterior(Net(function), blobs(), include="*"), Linearized)
