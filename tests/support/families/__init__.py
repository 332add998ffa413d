"""Tiny copies of published models: their architectures, quantization settings and key names, with random values.

architectures  each family's config.json, without its quantization
releases       the table: a family, its settings, and which layers are stored in which way
writing        makes the checkpoint of a release, and its unquantized twin
"""
