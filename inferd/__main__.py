from inferd.cli import main

main(prog_name="inferd")
