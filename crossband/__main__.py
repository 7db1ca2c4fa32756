from crossband.cli.app import main

main()
