"""The OpenAI-compatible server of `mlkit session serve`.

Two threads share the work. The main thread runs the generator, in `batch.py`. Another runs the event loop, which
answers HTTP in `app.py` and does all that needs a tokenizer.
"""
