from pagetide.cli import main

main()
