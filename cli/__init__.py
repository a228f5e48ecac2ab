"""The command line. It has no logic of its own: commands are generated from the operation table."""
