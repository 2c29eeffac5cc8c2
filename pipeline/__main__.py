import gc
import sys


def main() -> None:
    gc.set_threshold(50_000)  # Imports make no garbage worth looking for.
    if sys.argv[1:2] in (["run"], ["sync"]) and "--help" not in sys.argv:
        from pipeline.host.launch import start_template_early

        start_template_early()
    from pipeline import cli

    cli.main()


if __name__ == "__main__":
    main()
