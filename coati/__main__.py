from coati.cli import main

main()
