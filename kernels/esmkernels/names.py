"""Words for a choice of kernels. They need no torch."""

from collections.abc import Iterable

EVERY_KERNEL = "all"


def describe_kernels(disabled: Iterable[str]) -> str:
    """Returns words for the kernels in use, given those that are disabled."""
    disabled = sorted(disabled)
    if EVERY_KERNEL in disabled:
        return "the reference kernels"
    return "the tuned kernels" + (f" but for {', '.join(disabled)}" if disabled else "")
