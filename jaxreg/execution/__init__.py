"""Running the solvers: the two executors, the walks over tiles, devices and compiled programs."""
