"""The Python runner. Each bundle gets a copy as runner.py, so it imports nothing else of ours."""
