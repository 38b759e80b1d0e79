"""The exception that brainharmony adds to fluximport's."""

import fluximport as fx


class InputError(fx.FluxImportError, ValueError):
    """A scan, a table, an array or an option does not fit the model. The message gives the cause."""
