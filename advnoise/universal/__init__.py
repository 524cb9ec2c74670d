"""One noise that fools a network on most images."""
