"""The pass that leaves each rank its share of the model."""
