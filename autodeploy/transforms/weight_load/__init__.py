"""The one pass that reads tensor data."""
