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

install_servers() {
  local prefix=$kept/servers packages=(minio-server openssl 'postgresql 18.*')
  if [[ $(cat "$prefix/.complete" 2>/dev/null) != "${packages[*]}" ]]; then
    step "Installing MinIO and PostgreSQL from conda-forge"
    local installer=(env PYTHONPATH=runtime python -m tunery_runtime.conda_forge "$prefix" "$TUNERY_CACHE_DIR/conda")
    # The installer's library is known to crash now and then, and a second run finishes the job.
    "${installer[@]}" "${packages[@]}" || "${installer[@]}" "${packages[@]}"
    echo "${packages[*]}" >"$prefix/.complete"
  fi
  export TEST_SERVERS=$prefix/bin
}

# conda-forge's slurmctld does not start, so Slurm comes from the distribution.
install_slurm() {
  export PATH=$PATH:/usr/sbin:/sbin
  if command -v slurmctld >/dev/null && command -v munged >/dev/null; then
    return
  elif ! command -v apt-get >/dev/null; then
    echo "The tests need Slurm and munge. Install them with this system's package manager." >&2
    return 1
  elif ((EUID)); then
    [[ -e $kept/slurm/.complete ]] || unpack_slurm "$kept/slurm"
    PLUGINS=$(echo "$kept"/slurm/usr/lib/*/slurm-wlm)
    export PLUGINS PATH=$kept/slurm/commands:$PATH
  else
    step "Installing Slurm"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends slurm-wlm munge >/dev/null
  fi
}

# Without root: the same packages in a folder, each command behind a script that finds its libraries.
unpack_slurm() {
  step "Unpacking Slurm"
  local folder=$1 file name libraries
  mkdir -p "$folder"/{lists/partial,cache/archives/partial,commands}
  local apt=(apt-get -qq -o Debug::NoLocking=1 -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder/cache")
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends slurm-wlm munge
  for file in "$folder"/cache/archives/*.deb; do dpkg-deb -x "$file" "$folder"; done
  libraries=$(dirname "$folder"/usr/lib/*/slurm-wlm)
  for file in "$folder"/usr/{bin,sbin}/{s*,munge*}; do
    [[ -x $file ]] || continue
    # Slurm's daemons go by the name they are called, and Debian's files end in -wlm.
    name=$(basename "$file" -wlm)
    printf '#!/bin/bash\nLD_LIBRARY_PATH=%q exec -a %q %q "$@"\n' \
      "$libraries:$libraries/slurm-wlm" "$name" "$file" >"$folder/commands/$name"
  done
  chmod +x "$folder"/commands/*
  touch "$folder/.complete"
}
