"""The command's entry point. It imports nothing slow until Ctrl-C can give no traceback."""

import signal

lazy from cmtrace import cli


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    cli.main(prog_name="cmtrace")


if __name__ == "__main__":
    main()
