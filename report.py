"""Tables and plots from runs, with the paper's figures where it has any: `python report.py RUN...`."""

if __name__ == "__main__":
    from app.report_command import main

    main()
