# Sourced by the other scripts, which then run as root in the checkout.
set -euo pipefail
[ "$(id -u)" = 0 ] || exec sudo --preserve-env=CI "$0" "$@"
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin

install_packages() {
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
        libbpf1 python3-venv "$@" >/dev/null
}
