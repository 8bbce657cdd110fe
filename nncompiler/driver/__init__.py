"""One compile: its options, its list of stages, and the check of its result."""
