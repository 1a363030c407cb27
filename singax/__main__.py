from singax.cli import main

main()
