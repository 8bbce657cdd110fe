"""`--check`: compare a new bundle with the IR interpreter."""
