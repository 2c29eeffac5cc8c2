"""What the scheduler and the workers say to each other."""
