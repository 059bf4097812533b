"""Run the command line in this process."""

from sklearn_caat.cli import main


def run_command(*arguments):
    """Run the command line, and return its exit status."""
    return main([str(argument) for argument in arguments])


def capture_error(capsys, *arguments):
    """Run a command that must fail, and return its one-line error message."""
    capsys.readouterr()
    assert run_command(*arguments) != 0
    stderr_lines = capsys.readouterr().err.splitlines()
    (line,) = [line for line in stderr_lines if not line.startswith("Read")]
    assert line.startswith("sklearn-caat: error: ")
    return line
