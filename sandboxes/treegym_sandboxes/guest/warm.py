"""Work done once, before the first fork, so that no run pays for it."""


def warm_up() -> None:
    import numpy
    import numpy.random
    import sympy

    # Both libraries import and allocate much on first use.
    numpy.linalg.solve(numpy.eye(200) @ numpy.eye(200), numpy.ones(200))
    t = sympy.Symbol("warm")
    sympy.solve(t**2 - 3, t)
    sympy.simplify(sympy.sin(t) ** 2 + sympy.cos(t) ** 2)
    str(sympy.integrate(t * sympy.exp(t), t))


def reseed() -> None:
    """A fork copies the generators' state. Python's own `random` reseeds itself."""
    import numpy.random
    import sympy.core.random

    numpy.random.seed()
    sympy.core.random.seed()


if __name__ == "__main__":
    warm_up()
