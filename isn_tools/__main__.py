from isn_tools.cli.main import main

main()
