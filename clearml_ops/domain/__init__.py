"""Tasks, models, metric curves and conditions on them, the same from either source."""
