from truetune.cli.app import main

main()
