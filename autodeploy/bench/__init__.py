"""`autodeploy bench`: five workloads, each beside the memory-bandwidth floor."""
