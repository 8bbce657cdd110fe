"""The parts of nnrun: files to arrays, arrays to batches, and outputs to text and files."""
