"""schemathesis against a host's OpenAPI document. `scripts/fuzz` runs it with no network but loopback."""

import subprocess
import sys
from pathlib import Path

from hosts import Host

# These end the host or the Computer under test, reach for a network, or take minutes.
LEFT_OUT = r"host\.stop|computers\.delete|images\.pull|vms\.build"
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
CHECKS += ",negative_data_rejection,ignored_auth,unsupported_method"
# A backend that is not there is the contract's 503, and no fault.
CONFIG = """
[parameters]
"path.name" = "fuzz"
[checks.not_a_server_error]
expected-statuses = ["1xx", "2xx", "3xx", "4xx", 503]
[checks.negative_data_rejection]
expected-statuses = ["4xx"]
"""

with Host() as host:
    host.client.computer("fuzz")
    (host.folder / "schemathesis.toml").write_text(CONFIG)
    argv = [Path(sys.executable).with_name("schemathesis"), "run", f"{host.url}/openapi.json", "--seed", "1"]
    argv += ["--header", f"Authorization: Bearer {host.token}", "--checks", CHECKS, "--request-timeout", "130"]
    argv += ["--max-examples", "20"]  # For each operation. That takes a few minutes; a later argument overrides it.
    code = subprocess.run([*argv, "--exclude-operation-id-regex", LEFT_OUT, *sys.argv[1:]], cwd=host.folder).returncode
sys.exit(code)
