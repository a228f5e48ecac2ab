"""`optimize plan`. Only `measure.py` imports torch."""
