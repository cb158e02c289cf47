"""The OpenAI-compatible server. It needs the `serve` extra, and uses only the public interface."""
