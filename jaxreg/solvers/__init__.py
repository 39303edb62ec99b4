"""The solvers. Each works on a tile of problems; a single fit is a tile of one.

`batched` settles ordinary problems a whole tile at a time, and the routes in `host` settle special ones on NumPy.
`fallback` takes what they leave, one member at a time, and solves it or says why it cannot. `plan` chooses among them.
"""
