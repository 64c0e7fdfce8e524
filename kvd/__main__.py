from kvd.cli import main

main(prog_name="kvd")
