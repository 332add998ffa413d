"""Towers: the parts of a model that only images, video or audio go through, so that a rank may skip them."""
