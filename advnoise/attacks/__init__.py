"""Per-image attacks: one batch in, one batch out."""
