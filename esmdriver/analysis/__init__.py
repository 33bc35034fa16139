"""Off the time loop: opening, scoring and drawing what runs wrote."""
