"""The outputs of `fit_posterior`'s models in closed form: N(f(x), J Σ Jᵀ), from one pass.

J is the Jacobian of an example's outputs in the weights. It follows from each layer's input, and
the outputs' gradients at that layer's output. `tape` records the operations after those layers, and
`rules` has their derivatives as plain operations, because torch cannot export its autograd. Where
a rule is missing, `backward` uses autograd. `covariance` then applies Σ. `last_layer` is the
shorter way where only that layer is random.
"""

from bayesnn.predicting.closed_form.outputs import closed_form_outputs

__all__ = ["closed_form_outputs"]
