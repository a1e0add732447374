"""Keep Python's garbage collector from slowing a process's start."""

import gc


def make_full_collections_rare() -> None:
    """Importing torch and transformers otherwise sets off several, of a million objects each."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
