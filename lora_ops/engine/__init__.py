"""The forward and backward passes that `optimize_model` installs. `docs/architecture.md` has the derivation."""
