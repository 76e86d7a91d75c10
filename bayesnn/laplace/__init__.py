"""A posterior after training, from the Gauss–Newton curvature at the trained weights."""
