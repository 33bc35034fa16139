"""Reading and checking namelists."""
