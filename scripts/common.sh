# Sourced by the other scripts, which then run as root in the checkout.
set -euo pipefail
[ "$(id -u)" = 0 ] || exec sudo --preserve-env=CI "$0" "$@"
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin
PYTHON=python3.15
PACKAGERS="binutils debian-archive-keyring umoci xz-utils zstd"

install_packages() {
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null
}

install_requirements() {
    apt-get -qq update
    # Where libbpf is older than 1.0, as on Ubuntu 22.04, cmtrace runs on BCC.
    local engine=(libbpf1)
    [ -n "$(apt-cache pkgnames libbpf1)" ] || engine=(python3-bpfcc "linux-headers-$(uname -r)")
    install_packages "${engine[@]}"
}

# An environment that another Python made is emptied first.
make_venv() {
    [ -z "$(apt-cache pkgnames $PYTHON-venv)" ] || install_packages $PYTHON-venv
    command -v $PYTHON >/dev/null || {
        echo "this needs $PYTHON: install it, or if it is on your own PATH," \
            "run: sudo env \"PATH=\$PATH\" $0" >&2
        exit 1
    }
    [ -e "$1/bin/$PYTHON" ] || $PYTHON -m venv --clear "$1"
}
