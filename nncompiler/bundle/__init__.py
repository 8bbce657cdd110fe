"""From text to files: the manifest, the kernels and the runners of a bundle. Nothing is decided here."""
