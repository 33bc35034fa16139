"""Reading CF-like files as they come: finding them, their fields, their grids and their times."""
