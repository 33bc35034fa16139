"""Training emulators. The loop is the same for all; each model brings its loss."""
