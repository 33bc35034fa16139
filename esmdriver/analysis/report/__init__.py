"""The self-contained HTML pages that `report` draws."""
