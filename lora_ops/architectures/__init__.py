"""What each model family is made of, read from its config. The only code that knows a `model_type`. No torch."""
