"""The components that ship with esmdriver."""
