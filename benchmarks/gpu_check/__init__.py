"""`make gpu-check`: treegym's GPU code against plain code, its speed, and its memory against the plan.

`__main__`, `processes`, `report` and `wheels` use only the standard library, so that a broken torch still
gives a report. Each module of `parts` runs in a process of its own.
"""
