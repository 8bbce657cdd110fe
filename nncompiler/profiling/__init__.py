"""Measure what a model costs on a device, and what the device could do at best."""
