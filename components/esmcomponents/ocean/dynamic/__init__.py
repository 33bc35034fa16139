"""The slab ocean with wind-driven currents and waves in the tropics, after Zebiak and Cane (1987)."""
