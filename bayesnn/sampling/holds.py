from bayesnn.sampling.modes import Hold, held_noise, holding, is_free  # noqa: F401
