"""Work on several processes: their communication, their shares of the ensemble, and independent tasks on dask."""
