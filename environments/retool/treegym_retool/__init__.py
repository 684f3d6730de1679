"""Maths problems, solved with a Python interpreter."""
