"""Results as people read them. A result without a view of its own is shown as a table of its fields.

Importing a noun's module registers its views; `main.NOUNS` names the module.
"""

from .tables import has_rows, render, render_csv

__all__ = ["has_rows", "render", "render_csv"]
