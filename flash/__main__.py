from flash.cli.app import main

main()
