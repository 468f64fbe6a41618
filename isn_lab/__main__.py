from isn_lab.cli import main

main()
