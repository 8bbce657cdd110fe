"""Language models: their speed on prompts and in decoding."""
