"""Times compiled networks beside the usual runtime of each kind of device. Run `python -m benchmarks --help`."""
