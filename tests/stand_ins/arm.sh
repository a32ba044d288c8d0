#!/usr/bin/env bash
# Runs AArch64 Linux's Python under qemu with these arguments, after installing gradloom in it.
set -euo pipefail
# shellcheck source=tests/stand_ins/installing.sh
source "$(dirname "$0")/installing.sh"
guest=$installs/arm

install_debian qemu-user-static
install_conda "$guest" linux-aarch64 "python=$python_version" sysroot_linux-aarch64=2.28 libstdcxx
install_gradloom "$guest/lib/python$python_version/site-packages" aarch64-manylinux_2_28

# The core of Graviton 2 and Ampere Altra. LLVM learns of it from /proc/cpuinfo, which would
# describe the real processor, but qemu looks for every file in the guest's root first.
export QEMU_CPU=neoverse-n1 QEMU_LD_PREFIX=$guest/aarch64-conda-linux-gnu/sysroot
mkdir -p "$QEMU_LD_PREFIX/proc"
cat > "$QEMU_LD_PREFIX/proc/cpuinfo" <<END
processor       : 0
Features        : fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc asimddp
CPU implementer : 0x41
CPU part        : 0xd0c
END

# Python takes this script for its executable, so the processes that it starts are emulated too,
# with no change to the system's handlers of binaries.
cat > "$guest/bin/python-emulated" <<END
#!/bin/sh
exec qemu-aarch64-static -0 "\$0" "$guest/bin/python$python_version" "\$@"
END
chmod +x "$guest/bin/python-emulated"
exec "$guest/bin/python-emulated" "$@"
