"""Short cuts for NumPy data on one design, which share work among the strengths of a penalty and compile little.

Like the quick path, they leave whatever is out of the ordinary as `NOT_CONVERGED`.
"""
