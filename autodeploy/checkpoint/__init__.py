"""What is on disk, and the recipes that turn it into a graph's weights."""
