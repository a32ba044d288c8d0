# shellcheck shell=bash
# What the stand-ins share: how to install another system's Python, with gradloom, on x86-64 Debian.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
installs=${STAND_INS:-$root/build/stand-ins}
python_version=3.11  # Later ones call a function of Windows that Wine 8 lacks, CopyFile2.

# The guest imports the gradloom that is installed in it, and compiles each module only once.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export GRADLOOM_TEST_DEVICES=${GRADLOOM_TEST_DEVICES:-cpu}

# install_debian PACKAGE...
install_debian() {
    dpkg --status "$@" > /dev/null 2>&1 && return
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    [ "$(id -u)" -eq 0 ] || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --no-install-recommends "$@"
}

# install_conda FOLDER PLATFORM PACKAGE...
install_conda() {
    [ -e "$1/installed" ] && return
    if ! command -v micromamba > /dev/null; then
        echo "A stand-in needs micromamba on the PATH, to install Python from conda-forge." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$1" --platform "$2" --override-channels \
        --channel conda-forge "${@:3}"
    touch "$1/installed"
}

# install_gradloom SITE_PACKAGES PLATFORM
# pip would choose the dependencies of the system that it runs on. uv chooses those of PLATFORM.
install_gradloom() {
    install_conda "$installs/tools" linux-64 uv "python=$python_version"
    "$installs/tools/bin/uv" pip install --quiet --python "$installs/tools/bin/python" \
        --target "$1" --python-platform "$2" --only-binary :all: --no-binary gradloom \
        --reinstall-package gradloom "$root" --group "$root/pyproject.toml:test"
}
