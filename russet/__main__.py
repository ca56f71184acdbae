from russet.cli import main

main()
