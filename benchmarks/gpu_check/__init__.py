"""One check that gets the most from a few minutes on a GPU. `__main__.py` runs the stages that the others define."""
