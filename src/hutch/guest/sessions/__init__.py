"""Named shells and code contexts: programs that stay, and run one command or cell after another."""
