"""The parts of the supervisor. They run on Python 3.8 with the standard library alone."""
