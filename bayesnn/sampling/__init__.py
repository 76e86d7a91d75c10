"""Which draw is in force, and running a model under many."""
