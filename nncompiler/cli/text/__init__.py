"""Text in and out of a language model: `nnrun --prompt` and `--chat`."""
