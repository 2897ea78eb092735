"""Answer new inputs with a finished run: `python ask.py RUN --context TEXT`, `--file INPUTS`, or standard input."""

if __name__ == "__main__":
    from app.ask import main

    main()
