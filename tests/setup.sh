# Sourced by tests/run and bench/run: builds tuneryd and installs what they need, all outside the checkout.
# shellcheck shell=bash

if ((EUID)); then
  : "${TUNERY_CACHE_DIR:=${XDG_CACHE_HOME:-$HOME/.cache}/tunery}"
else
  : "${TUNERY_CACHE_DIR:=/var/cache/tunery}"
fi
kept=$TUNERY_CACHE_DIR/tests
mkdir -p "$kept"
export TUNERY_CACHE_DIR
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$kept/target}
export MYPY_CACHE_DIR=$kept/mypy RUFF_CACHE_DIR=$kept/ruff
# Without bytecode, every import of torch takes twice as long.
unset PYTHONDONTWRITEBYTECODE

step() { printf '\n== %s\n' "$*"; }

build_tuneryd() { # cargo profile
  step "Building tuneryd"
  cargo build --locked --workspace --profile "$1"
  export TUNERYD=$CARGO_TARGET_DIR/${1/dev/debug}/tuneryd
}

install_python() { # dependency groups
  step "Installing the Python environments"
  local uv
  uv=$("$TUNERYD" install)
  UV_PROJECT_ENVIRONMENT=$kept/env UV_CACHE_DIR=$TUNERY_CACHE_DIR/uv-cache \
    "$uv" sync --quiet --locked --inexact --project runtime --group conda "${@/#/--group=}"
  export PATH=$kept/env/bin:$PATH
}

install_from_conda_forge() { # folder, packages
  local prefix=$kept/$1
  shift
  if [[ $(cat "$prefix/.complete" 2>/dev/null) != "$*" ]]; then
    step "Installing $* from conda-forge"
    local installer=(env PYTHONPATH=runtime python -m tunery_runtime.conda_forge "$prefix" "$TUNERY_CACHE_DIR/conda" "$@")
    # The installer's library is known to crash now and then, and a second run finishes the job.
    "${installer[@]}" || "${installer[@]}"
    echo "$*" >"$prefix/.complete"
  fi
}

install_servers() {
  install_from_conda_forge servers minio-server 'postgresql 18.*'
  export TEST_SERVERS=$kept/servers/bin
}

install_slurm() {
  export PATH=$PATH:/usr/sbin:/sbin
  if command -v slurmctld >/dev/null && command -v munged >/dev/null; then
    return
  elif ((!EUID)) && command -v apt-get >/dev/null; then
    step "Installing Slurm"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends slurm-wlm munge >/dev/null
  else
    install_from_conda_forge slurm slurm
    echo "conda-forge's Slurm has no munge: while the tests run, any user of this machine can submit to it." >&2
    export PATH=$PATH:$kept/slurm/bin AUTH=none
  fi
}
