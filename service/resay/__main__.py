from resay.cli import main

main()
