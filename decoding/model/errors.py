"""Why a model cannot be served."""


class UnsupportedModelError(ValueError):
    """The engine cannot run this model correctly."""
