from isn_controller.cli.main import main

main()
