"""`python -m esmdriver` is the `esmdriver` command."""

from esmdriver.cli import main

if __name__ == "__main__":
    main()
