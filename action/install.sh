#!/usr/bin/env bash
# Install reprokit for the job's Python, and leave its torch as it is: that is the one to test.
set -euo pipefail

source=$(cd "$(dirname "$0")/.." && pwd)

if ! python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; then
  echo "reprokit: $(command -v python) has no torch. Install yours in an earlier step." >&2
  exit 125
fi

# An environment that uv made has no pip.
if python -m pip --version >/dev/null 2>&1; then
  install=(python -m pip install)
else
  install=(uv pip install --python "$(command -v python)")
fi

others=$(python - "$source/setup.cfg" <<'END'
import configparser, re, sys

setup = configparser.ConfigParser()
setup.read(sys.argv[1])
print(*(wanted for wanted in setup["options"]["install_requires"].split() if not re.match(r"torch\b", wanted)))
END
)
read -r -a others <<<"$others"
"${install[@]}" "${others[@]}"
"${install[@]}" --no-deps "$source"
