"""Short cuts for NumPy data that are fitted at many strengths of one penalty, by sharing work along the way.

Like the quick path, they leave whatever is out of the ordinary as `NOT_CONVERGED`.
"""
