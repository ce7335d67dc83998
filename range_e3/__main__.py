from range_e3.cli import main

main()
