"""Gymnasium's FrozenLake, played in text. Start reading at `environment.py`."""
