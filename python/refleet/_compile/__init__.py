"""The Python side of `compile`: guards on Python state, and running user code in a capture."""

# Pickles from earlier versions look for these here.
from refleet._compile.step import Step as Step
from refleet._compile.step import compile as compile
