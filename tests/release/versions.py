"""Running a test's host and its clients with different versions of Hutch."""

import copy
import json
import subprocess
import sys
from pathlib import Path

from hosts import Host


class VersionedHost(Host):
    """All that it starts runs with the Hutch of `python`, which may be changed between starts."""

    python = sys.executable

    def command(self, *arguments):
        return [*self.prefix, self.python, "-m", "hutch", *map(str, arguments)]

    def seen_by(self, python, **env):
        """The same host, for starting the clients of another version."""
        seen = copy.copy(self)
        seen.python, seen.env = python, self.env | env
        return seen

    def program(self, name, *arguments):
        """Run a file of `programs/` as the host's user, in its folder. Returns the JSON that it prints."""
        argv = [*self.prefix, self.python, Path(__file__).parent / "programs" / f"{name}.py", *map(str, arguments)]
        done = subprocess.run(argv, env=self.env, cwd=self.folder, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)
