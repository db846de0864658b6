"""What methods and kernels work with: targets, backends, draws, and the count of work done."""
