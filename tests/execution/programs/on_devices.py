"""Save what some verbs give on four CPU devices: all of this process's, or two each of two processes."""

import os
import pickle
import sys
from pathlib import Path

import jax

output, names, *cluster = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
if cluster:
    address, rank = f"127.0.0.1:{cluster[0]}", int(cluster[1])
    options = {
        "cluster_detection_method": "deactivate",
        "heartbeat_timeout_seconds": 20,
        "shutdown_timeout_seconds": 20,
    }
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, **options)

import numpy as np
from verbs import COUNTS, VERBS, X

import jaxreg
from jaxreg.execution import batches

mesh, used, attempt = jax.make_mesh((2, 2), ("host", "card")), [], batches.Batch.attempt
how = {"mesh": mesh} if cluster else {}


def watched(batch, tile):
    if names == "die" and rank == int(cluster[2]) and len(used) > 30:
        os._exit(9)
    solution = attempt(batch, tile)
    used.append(len(solution.status.devices()))
    return solution


batches.Batch.attempt = watched
while names == "die":
    VERBS["bootstrap"](X, **how)

results = {}
if cluster:

    def fail(batch, tile):
        if rank == 1:
            raise OSError("only here")
        return attempt(batch, tile)

    for name, data, stand_in in (("unlike data", X + rank, attempt), ("one fails", X, fail)):
        batches.Batch.attempt = stand_in
        try:
            jaxreg.fit_many(jaxreg.Model(), data, np.tile(COUNTS[0], (301, 1)), **how)
        except (ValueError, OSError, RuntimeError) as error:
            results[name] = str(error)
    batches.Batch.attempt = watched
    VERBS["bootstrap"](X, **how)
    results["tiles"] = len(used)
results |= {name: VERBS[name](X, **how) for name in names.split()}
if not cluster:
    batches.Batch.attempt = attempt

    def total(X, mesh):
        return (jaxreg.fit_many(jaxreg.Model(), X, COUNTS[:3], mesh=mesh).coef ** 2).sum()

    with jax.enable_x64(True):
        results["gradient"] = np.asarray(jax.jit(jax.grad(total), static_argnums=1)(X, mesh))
        results["traced"] = np.asarray(jax.jit(lambda X: VERBS["bootstrap"](X, mesh=mesh))(X))
    placed = jax.device_put(X, jax.devices()[2])
    results["placed"] = np.asarray(VERBS["bootstrap"](placed) + 0 * placed[0, 0])
    results["on one other"] = np.asarray(VERBS["bootstrap"](placed, mesh=jax.sharding.Mesh(jax.devices()[3:], ("b",))))
    results["explicit"] = np.asarray(VERBS["bootstrap"](jax.device_put(X, jax.NamedSharding(mesh, jax.P("host")))))
    with jax.set_mesh(mesh):
        results["in a mesh"] = VERBS["bootstrap"](X)
    with jax.set_mesh(auto := jax.sharding.Mesh(jax.devices(), ("b",))):
        results["traced in a mesh"] = np.asarray(jax.jit(lambda X: VERBS["bootstrap"](X, mesh=auto))(X))
Path(output).write_bytes(pickle.dumps((results, used)))
