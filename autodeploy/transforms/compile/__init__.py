"""The pass that decides how the finished graph is executed."""
