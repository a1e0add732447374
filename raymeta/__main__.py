from raymeta.cli import main

main()
