"""Conversations with a model and its adapter."""
