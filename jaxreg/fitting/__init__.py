"""Fitting one problem or a batch: the verbs, their result, tiling, and the implicit derivative."""
