"""The solvers. Each works on a tile of problems; a single fit is a tile of one.

`quick` settles ordinary problems a whole tile at a time. `careful` takes whatever that leaves, one member at a
time, and either solves it or says why it cannot. Both use the same `methods`.
"""
