"""How each operation changes moments. Importing this package registers the rules."""

from bayesnn.predicting.moments.rules import (  # noqa: F401
    activations,
    arithmetic,
    convolutions,
    embeddings,
    linear,
    norms,
    pooling,
    shapes,
    unchanged,
)
