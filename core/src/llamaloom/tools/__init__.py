"""Tools that run a model."""
