from reprokit.cli import main

main(prog_name="reprokit")
