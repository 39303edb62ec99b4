"""The host's routes, for NumPy data on one design. They share work along a path of penalties, and compile little.

Like the batched route, they leave whatever is out of the ordinary as `NOT_CONVERGED`.
"""
