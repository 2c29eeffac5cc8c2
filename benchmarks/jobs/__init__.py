"""The four workloads as the product's jobs, a file each, with nothing tuned."""
