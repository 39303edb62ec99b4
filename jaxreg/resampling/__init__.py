"""Studies made of many refits: the bootstrap and the bias-variance decomposition."""
