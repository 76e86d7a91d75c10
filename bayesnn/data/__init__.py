"""From the user's files to tensors.

`datasets.load_splits` gives the training, validation and test tensors, with the `Schema` that
encoded them. `inputs.read_inputs` encodes new files with that schema.
"""
