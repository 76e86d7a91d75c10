from bayesnn.sampling.draws import Turn, samples_each, turns_of  # noqa: F401
