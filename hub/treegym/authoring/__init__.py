"""Tools for writing an environment: a package to start from, a checker, and a way to play it by hand."""
