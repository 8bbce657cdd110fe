"""The frontends for language models: GGUF files and Hugging Face folders."""
