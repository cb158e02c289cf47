"""Serving one model from several processes. Nothing here is imported while `world_size` is 1."""
