"""Results as people read them. A result without a view of its own is shown as a table of its fields.

Importing a module here registers its views; `main.NOUNS` names each noun's.
"""

from .tables import formats_of, render_as, render_rest

__all__ = ["formats_of", "render_as", "render_rest"]
