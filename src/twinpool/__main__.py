from twinpool.cli import main

main()
