"""Named result arrays, their storage, and statistics over them. Nothing here imports torch."""
