"""The environment variables of a program that the model drives. It may print any of them into the samples."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase

from surefoot.redaction import hide_secrets

_PLAIN = (
    "PATH HOME USER LOGNAME SHELL TERM LANG LANGUAGE LC_* TZ TMPDIR XDG_*_HOME LD_LIBRARY_PATH PYTHONPATH PYTHONHOME "
    "PYTHONHASHSEED VIRTUAL_ENV CONDA_PREFIX NODE_PATH JAVA_HOME OMP_NUM_THREADS SSL_CERT_FILE SSL_CERT_DIR "
    "REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy"
)


def plain_environment(names: Sequence[str]) -> dict[str, str]:
    """Returns the environment variables that any program needs in order to run, and those in `names`."""
    variables = {}
    for name, value in os.environ.items():
        is_plain = any(fnmatchcase(name, pattern) for pattern in _PLAIN.split())
        if name in names or (is_plain and hide_secrets(value) == value):  # A proxy's address may hold a password.
            variables[name] = value
    return variables
