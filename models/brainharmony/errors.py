"""The exception that brainharmony adds to fluximport's."""

import fluximport as fx


class InputError(fx.FluxImportError, ValueError):
    """A scan, a table, an array or an option does not fit the model. The message gives the cause.

    Examples:
        >>> try:
        ...     bh.pad_scan(np.ones((2, 1000)), tr=2.0)
        ... except bh.InputError as error:
        ...     print(error)
        the scan is too long: it has 1000 samples, and 18 windows hold 324 at a TR of 2 s; ...
    """
