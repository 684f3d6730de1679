"""Find a secret noun by asking yes-or-no questions."""
