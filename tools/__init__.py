"""Tools for those who work on the compiler."""
