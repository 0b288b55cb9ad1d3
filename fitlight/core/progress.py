"""A progress bar that appears only after a delay."""

from tqdm import tqdm

DELAY_SECONDS = 2


def create_progress_bar(description: str, total: int, unit: str) -> tqdm:
    """Return a text progress bar, which both terminals and notebooks display."""
    return tqdm(desc=description, total=total, unit=f" {unit}", delay=DELAY_SECONDS, leave=False, disable=False)
