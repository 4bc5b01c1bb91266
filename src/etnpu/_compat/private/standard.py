"""The private names of Python's own library."""

from etnpu._compat.private.access import getter

actions_of = getter("_actions")
