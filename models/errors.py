"""The root of the exception tree, and the error for an engine that cannot start."""


class HeadraceError(Exception):
    """The base of every error that Headrace raises."""


class LoadError(HeadraceError):
    """A checkpoint or an engine setting cannot be used."""
