"""Passes that give stateful ops their caches."""
