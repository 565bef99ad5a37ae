"""Runs the lanes of a batch on the workers of a Dask cluster.

    controller/                           Dask worker            a process beside that worker
    runner, lanes, file_server  <- link ->   relay   <- pipe ->  process, file_client, the usual lanes

Dask assignments the lanes: each takes a slot, which is a Dask task that holds one of a worker's threads.
"""
