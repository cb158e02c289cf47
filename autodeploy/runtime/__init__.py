"""The engine that serves a compiled graph."""
