"""The backend that uses Numba. Its loops check no bounds, so only this package allocates the arrays that they fill."""
