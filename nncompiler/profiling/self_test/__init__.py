"""nnprofile --self-test: checks and timings on the user's device, in a file to attach to a bug report."""
