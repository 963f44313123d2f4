from cmtrace.cli import main

main(prog_name="cmtrace")
