"""Finds a template's chat format: one that a plugin declares, or one derived from the template."""
