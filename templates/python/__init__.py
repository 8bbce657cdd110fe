"""The Python runner. The compiler imports these modules, and joins them into the runner.py of each bundle."""
