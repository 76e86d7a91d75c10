"""Tables: from files to typed columns, and from those to tensors."""
