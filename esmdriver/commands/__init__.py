"""The commands, a file for each. Those that work on results or on training data have packages of their own."""
