#!/usr/bin/env bash
# Runs Windows' Python under Wine with these arguments, after installing gradloom in it.
set -euo pipefail
# shellcheck source=tests/stand_ins/installing.sh
source "$(dirname "$0")/installing.sh"
guest=$installs/windows

install_debian wine wine64 binutils
install_conda "$guest" win-64 "python=$python_version"
install_gradloom "$guest/Lib/site-packages" x86_64-pc-windows-msvc

# Each run has a new drive C:, with an empty cache. It is kept out of the checkout, since it has a
# link to the root folder.
WINEPREFIX=$(mktemp -d)
trap 'wineserver --kill || true; rm -rf "$WINEPREFIX"' EXIT
# Wine 8's own C library lacks functions that NumPy calls, so Microsoft's comes first. The empty
# entries keep Wine from offering to download .NET and a browser, and from waiting in a debugger.
export WINEPREFIX WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe="

# Wheels that are written in Rust get random numbers from a library that Wine 8 lacks. This one has
# no code, and forwards the call to an older function with the same arguments.
printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$WINEPREFIX/forward.def"
ld -m i386pep --shared --entry 0 "$WINEPREFIX/forward.def" -o "$guest/bcryptprimitives.dll"

wine winecfg -v win10 2> /dev/null  # It would complain that there is no 32-bit Wine.
# Python cannot start on a redirected file that Wine hands it, but it can on pipes.
true | wine "$guest/python.exe" "$@" 2>&1 | cat
