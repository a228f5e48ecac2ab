"""The SQLite database in `MLKIT_HOME`."""
