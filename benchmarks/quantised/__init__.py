"""Quantised models: their size as bundles, their accuracy layer by layer, and their speed."""
