"""Studies made of many refits: `boot` resamples data, `simulation` draws them anew, and `selection` tunes a model."""
