"""What the emulators share: their fields as channels, their normalisation, and how they are loaded and trained."""
