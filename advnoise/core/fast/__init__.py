"""Everything that only makes a model's forward and backward pass faster."""
