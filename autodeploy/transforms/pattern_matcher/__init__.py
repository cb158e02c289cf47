"""Passes that recognise structure in aten ops and give it a canonical op."""
