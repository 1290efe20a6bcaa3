# Sourced by the scripts beside it, with $root set to the checkout.

# system_packages NAME...: install the Debian packages that are missing.
system_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "This machine has no apt-get. If something is missing, install its equivalent of: $*" >&2
        return
    fi
    local missing=() name sudo=()
    for name in "$@"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo)
    echo "Installing ${missing[*]}" >&2
    "${sudo[@]}" apt-get update -qq </dev/null >&2
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" </dev/null >/dev/null
}

# python_packages STAMP PIP_ARGUMENT...: install into .venv, unless that was done since the requirements changed.
python_packages() {
    local stamp=$root/.venv/$1 python
    shift
    [[ $stamp -nt $root/pyproject.toml && $stamp -nt $root/requirements-dev.txt ]] && return
    if [[ ! -x $root/.venv/bin/uv ]]; then
        for python in /usr/bin/python3 python3 python3.13 python3.12 python3.11 ""; do
            [[ $python ]] || { echo "Hutch needs Python 3.11 or later." >&2; exit 1; }
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        "$python" -m venv "$root/.venv"
        "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check \
            --constraint "$root/requirements-dev.txt" uv >&2
    fi
    "$root/.venv/bin/uv" pip install --quiet --compile-bytecode --python "$root/.venv/bin/python" \
        --constraint "$root/requirements-dev.txt" --editable "$root" "$@" >&2
    touch "$stamp"
}

# unpack FOLDER PACKAGE...: put the files of Debian packages in the tests' cache. Installing a server would start it.
unpack() {
    local cache=/var/tmp/hutch-test-cache-$EUID folder=$1 scratch sudo=()
    shift
    [[ ! -d $cache/$folder ]] && command -v apt-get >/dev/null || return 0
    ((EUID == 0)) || sudo=(sudo)
    [[ $(apt-cache madison "${1%=*}") ]] || "${sudo[@]}" apt-get update -qq </dev/null >&2
    mkdir -p "$cache"
    scratch=$(mktemp -dp "$cache")
    (cd "$scratch" && apt-get download -qq -o APT::Sandbox::User=root "$@" &&
        for file in ./*.deb; do dpkg -x "$file" files; done) >&2
    mv -T "$scratch/files" "$cache/$folder" || [[ -d $cache/$folder ]]
    rm -r "$scratch"
}

# old_package NAME VERSION: unpack an old version of a Debian package, if apt offers it.
old_package() {
    local version sudo=()
    [[ ! -d /var/tmp/hutch-test-cache-$EUID/old-$1 ]] && command -v apt-get >/dev/null || return 0
    ((EUID == 0)) || sudo=(sudo)
    [[ $(apt-cache madison "$1") ]] || "${sudo[@]}" apt-get update -qq </dev/null >&2
    version=$(apt-cache madison "$1" | awk -v wanted="$2" 'index($3, wanted) == 1 && !seen++ { print $3 }')
    [[ -z $version ]] || unpack "old-$1" "$1=$version"
}

# conda_environment NAME PACKAGE...: install from conda-forge, once for all checkouts. Tests that need it skip without.
conda_environment() {
    local folder=/var/tmp/hutch-test-$1-$EUID
    shift
    [[ -e $folder/installed ]] || ! command -v micromamba >/dev/null && return
    echo "Installing $*" >&2
    flock "$folder.lock" micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" >&2
    touch "$folder/installed"
}

# cached_packages FOLDER pip|npm ARGUMENT...: install what cannot share .venv in the tests' cache, once for all checkouts.
cached_packages() {
    local folder=/var/tmp/hutch-test-cache-$EUID/$1 scratch
    [[ ! -d $folder ]] || return 0
    mkdir -p "${folder%/*}"
    scratch=$(mktemp -dp "${folder%/*}")
    if [[ $2 == pip ]]; then
        "$root/.venv/bin/uv" pip install --quiet --compile-bytecode --python "$root/.venv/bin/python" --target "$scratch" "${@:3}"
    else
        npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$scratch" "${@:3}"
    fi >&2
    chmod 755 "$scratch"
    mv -T "$scratch" "$folder" || rm -r "$scratch"
}

# evals_environment: Harbor and mini-swe-agent, whose pins clash with those of .venv. Harbor also needs Python 3.12.
evals_environment() {
    local folder=/var/tmp/hutch-test-evals-$EUID pins=$root/requirements-evals.txt
    conda_environment evals python=3.12
    [[ -e $folder/installed ]] || return 0
    cat "$root/pyproject.toml" "$pins" | cmp -s - "$folder/pins" && return
    flock "$folder.lock" "$root/.venv/bin/uv" pip install --quiet --compile-bytecode --python "$folder/bin/python" \
        --constraint "$pins" --requirement "$root/pyproject.toml" --extra harbor --extra mini-swe-agent >&2
    cat "$root/pyproject.toml" "$pins" > "$folder/pins"
}

RUNTIME_PACKAGES=(bubblewrap libseccomp2 ripgrep python3 python3-venv git)
VM_PACKAGES=(qemu-system-x86 qemu-utils mmdebstrap fakeroot fakechroot e2fsprogs)
