"""Runs mixtures of experts whose weights are quantized."""
