from esmdriver.cli import main

main()
