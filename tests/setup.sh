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
  local uv version
  uv=$("$TUNERYD" install)
  UV_PROJECT_ENVIRONMENT=$kept/env UV_CACHE_DIR=$TUNERY_CACHE_DIR/uv-cache \
    "$uv" sync --quiet --locked --inexact --project runtime --group conda "${@/#/--group=}"
  export PATH=$kept/env/bin:$PATH
  # The stand-in for a package mirror serves uv's real wheel, whose hash is pinned.
  version=$("$uv" --version | cut -d' ' -f2)
  compgen -G "$kept/wheels/uv-$version-*.whl" >/dev/null || UV_CACHE_DIR=$TUNERY_CACHE_DIR/uv-cache \
    "$uv" tool run --quiet pip download --quiet --no-deps --dest "$kept/wheels" "uv==$version"
}

from_conda_forge() { # prefix, packages
  local prefix=$1; shift
  [[ $(cat "$prefix/.complete" 2>/dev/null) != "$*" ]] || return 0
  step "Installing from conda-forge: $*"
  local installer=(env PYTHONPATH=runtime python -m tunery_runtime.conda_forge "$prefix" "$TUNERY_CACHE_DIR/conda")
  # The installer's library is known to crash now and then, and a second run finishes the job.
  "${installer[@]}" "$@" || "${installer[@]}" "$@"
  echo "$*" >"$prefix/.complete"
}

install_servers() {
  from_conda_forge "$kept/servers" minio-server openssl 'postgresql 18.*'
  export TEST_SERVERS=$kept/servers/bin
}

# In an environment of its own, since its pins are not the runtime's.
install_mlflow() {
  local uv pins=tests/mlflow/requirements.txt
  ! cmp -s "$pins" "$kept/mlflow/.complete" || return 0
  step "Installing MLflow"
  uv=$("$TUNERYD" install)
  "$uv" venv --quiet --clear --python "$kept/env/bin/python" "$kept/mlflow"
  UV_CACHE_DIR=$TUNERY_CACHE_DIR/uv-cache "$uv" pip sync --quiet --python "$kept/mlflow" "$pins"
  cp "$pins" "$kept/mlflow/.complete"
}

# With a Python that every account may run, for the tests whose jobs must not be root's.
install_apptainer() {
  from_conda_forge "$kept/apptainer" apptainer "python $(python -c 'import sys; print("%d.%d.*" % sys.version_info[:2])')"
}

from_npm() { # a folder of tests/ with a lock file
  if ! command -v npm >/dev/null || ! node -e 'process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)'; then
    from_conda_forge "$kept/node" 'nodejs 22.*'
    export PATH=$kept/node/bin:$PATH
  fi
  ! cmp -s "tests/$1/package-lock.json" "$kept/$1/.complete" || return 0
  step "Installing from npm: $1"
  mkdir -p "$kept/$1"
  cp "tests/$1"/package{,-lock}.json "$kept/$1"
  npm ci --prefix "$kept/$1" --ignore-scripts --no-audit --no-fund --loglevel error
  cp "tests/$1/package-lock.json" "$kept/$1/.complete"
}

install_oidc_provider() {
  from_npm oidc
  export TEST_OIDC=$kept/oidc
}

declare -A browser_packages=([chromium]=chromium)

install_browser() {
  from_debian browser
  from_npm axe
  export TEST_AXE=$kept/axe
}

# Each program of a login node, and its package. conda-forge's slurmctld does not start.
declare -A site_packages=(
  [slurmctld]=slurm-wlm [munged]=munge [slurmdbd]='slurmdbd slurm-wlm-mysql-plugin'
  [mariadbd]=mariadb-server-core [my_print_defaults]=mariadb-client-core [sshd]=openssh-server [ssh]=openssh-client
  [ip]=iproute2
)

install_site() {
  from_debian site
  [[ $PATH != "$kept/site/commands:"* ]] || export UNPACKED=$kept/site
}

# What the gateway's benchmark compares with, and its load generator.
declare -A proxy_packages=([nginx]=nginx [wrk]=wrk)

install_proxy() { from_debian proxy; }

declare -A deployment_packages=(
  [curl]=curl [prometheus]=prometheus [promtool]=prometheus [systemd-analyze]=systemd [wget]=wget
)

# What docker-compose.yml and deploy/ are checked and run with.
install_deployment() {
  from_conda_forge "$kept/compose" docker-compose seaweedfs
  export TEST_COMPOSE=$kept/compose
  from_debian deployment
}

from_debian() { # the NAME of a table NAME_packages
  export PATH=$PATH:/usr/sbin:/sbin
  local -n packages=$1_packages
  local name missing=()
  for name in $(printf '%s\n' "${!packages[@]}" | sort); do
    # shellcheck disable=SC2206
    command -v "$name" >/dev/null || missing+=(${packages[$name]})
  done
  if ((${#missing[@]} == 0)); then
    return
  elif ! command -v apt-get >/dev/null; then
    echo "The tests need ${missing[*]}. Install them with this system's package manager." >&2
    return 1
  elif ((EUID)); then
    [[ $(cat "$kept/$1/.complete" 2>/dev/null) == "${missing[*]}" ]] || unpack_packages "$kept/$1" "${missing[@]}"
    export PATH=$kept/$1/commands:$PATH
  else
    install_packages "${missing[@]}"
  fi
}

# The tests start daemons of their own, so those of the packages run neither now nor after a reboot.
install_packages() (
  step "Installing $*"
  local units=/lib/systemd/system policy=/usr/sbin/policy-rc.d before unit
  if [[ ! -e $policy ]]; then
    trap 'rm $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$policy"
  fi
  before=$(ls "$units" 2>/dev/null || true)
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
  for unit in {munge,nginx,prometheus,slurmctld,slurmd,slurmdbd,ssh}.service; do
    if [[ -e $units/$unit ]] && ! grep -qxF "$unit" <<<"$before" && command -v systemctl >/dev/null; then
      systemctl --quiet disable --now "$unit" 2>/dev/null || systemctl --quiet disable "$unit"
    fi
  done
)

# Without root: the same packages in a folder, each command behind a script that finds its libraries.
unpack_packages() {
  local folder=$1 file name libraries; shift
  step "Unpacking $*"
  rm -rf "$folder"
  mkdir -p "$folder"/{lists/partial,cache/archives/partial,commands}
  local apt=(apt-get -qq -o Debug::NoLocking=1 -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder/cache")
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends "$@"
  for file in "$folder"/cache/archives/*.deb; do dpkg-deb -x "$file" "$folder"; done
  libraries=$(find "$folder"/{usr/,}lib -maxdepth 2 \( -name '*-linux-gnu' -o -name slurm-wlm \) -printf %p: 2>/dev/null || true)
  for file in "$folder"/{usr/,}{bin,sbin}/{s*,munge*,mariadb*,curl,ip,nginx,prom*,wget,wrk} "$folder"/usr/lib/chromium/chromium; do
    [[ -x $file ]] || continue
    # Slurm's daemons go by the name they are called, and Debian's files end in -wlm. sshd wants its full path.
    name=$(basename "$file" -wlm)
    printf '#!/bin/bash\nLD_LIBRARY_PATH=%q exec -a %q %q "$@"\n' \
      "${libraries%:}" "${name/sshd/$file}" "$file" >"$folder/commands/$name"
  done
  chmod +x "$folder"/commands/*
  echo "$*" >"$folder/.complete"
}
