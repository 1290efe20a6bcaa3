"""`hutch completion`."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script with which Tab completes commands and Computers' names.

    \b
    In ~/.bashrc:                  eval "$(hutch completion bash)"
    In ~/.zshrc, after compinit:   eval "$(hutch completion zsh)"
    In ~/.config/fish/config.fish: hutch completion fish | source
    """
    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "hutch", "_HUTCH_COMPLETE").source())
