#!/usr/bin/env bash
# Tests the native provider on one of Debian's kernels, under software emulation with no network
# device, as an unprivileged user with ptrace_scope=1. As root on Debian 12, with uv on PATH:
#
#   .ci/kernels.sh ARCHITECTURE VERSION [COMMAND...]
#
# ARCHITECTURE is amd64 or arm64, and VERSION is 6.1 or 6.12. COMMAND runs in the virtual machine,
# in a copy of the repository. The default is .ci/kernel-tests.sh.
set -euo pipefail
SELF=$(realpath "$0")
. "$(dirname "$SELF")/common.sh"
REPOSITORY=$(dirname "$(dirname "$SELF")")
ARCHITECTURE=${1:-} VERSION=${2:-}
TIMEOUT_SECONDS=7200

case $ARCHITECTURE in
amd64) MACHINE=x86_64 QEMU_PACKAGE=qemu-system-x86 CONSOLE=ttyS0 QEMU_OPTIONS=(-cpu Nehalem) ;;
arm64) MACHINE=aarch64 QEMU_PACKAGE=qemu-system-arm CONSOLE=ttyAMA0 QEMU_OPTIONS=(-machine virt -cpu cortex-a72) ;;
*) exit_with_usage ;;
esac
case $VERSION in
6.1) KERNEL_METAPACKAGE=linux-image-cloud-$ARCHITECTURE ;;
6.12) KERNEL_METAPACKAGE=linux-image-6.12-cloud-$ARCHITECTURE ;;
*) exit_with_usage ;;
esac
shift 2
[ $# -gt 0 ] || set -- .ci/kernel-tests.sh
CACHE=$CI_CACHE/kernels-$ARCHITECTURE

# run_apt PROGRAM ARGUMENT...: runs apt for $ARCHITECTURE, with state separate from the host's.
run_apt() {
    "$1" -qq -o APT::Architecture="$ARCHITECTURE" -o APT::Architectures="$ARCHITECTURE" \
        -o Dir::State="$CACHE/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$CACHE/apt" \
        -o APT::Sandbox::User=root "${@:2}"
}

# Builds $CACHE/root. The packages are only extracted, because their scripts cannot run on a host
# of another architecture.
build_base_system() {
    [ -e "$CACHE/root" ] && return
    local tree=$CACHE/root.part package directory
    rm -rf "$tree" "$CACHE/apt" && mkdir -p "$CACHE"/apt/{lists,archives}/partial "$tree"
    run_apt apt-get update
    run_apt apt-get install -y --download-only --no-install-recommends \
        '?essential' git iproute2 kmod mount netbase python3 >/dev/null
    for directory in bin sbin lib lib64; do
        mkdir -p "$tree/usr/$directory" && ln -s "usr/$directory" "$tree/$directory"
    done
    for package in "$CACHE"/apt/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -C "$tree" -x --keep-directory-symlink \
            --exclude=./usr/share/{doc,locale,man}
    done
    printf '%s\n' root:x:0:0::/root:/bin/bash user:x:1000:1000::/home/user:/bin/bash >"$tree/etc/passwd"
    printf '%s\n' root:x:0: user:x:1000: >"$tree/etc/group"
    echo '127.0.0.1 localhost' >"$tree/etc/hosts"
    touch "$tree/etc/resolv.conf"
    compile_bytecode "$tree" usr/lib/python3.11
    mv "$tree" "$CACHE/root"
}

# compile_bytecode ROOT DIRECTORY: compiling is far faster on the host than under emulation.
compile_bytecode() {
    /usr/bin/python3.11 -m compileall -q -s "$1" -p / "$1/$2"
}

download_kernel() {
    [ -e "$CACHE/$VERSION" ] && return
    local package tree=$CACHE/$VERSION.part
    run_apt apt-get update
    package=$(run_apt apt-cache show --no-all-versions "$KERNEL_METAPACKAGE" | sed -n 's/^Depends: \([^ ,]*\).*/\1/p')
    rm -rf "$tree" && mkdir "$tree"
    (cd "$tree" && run_apt apt-get download "$package" && dpkg-deb -x ./*.deb . && rm ./*.deb)
    depmod --basedir "$tree" "$(ls "$tree/lib/modules")"
    mv "$tree" "$CACHE/$VERSION"
}

# install_project ROOT: installs the working tree into a venv, and copies its other files.
install_project() {
    local site_packages=opt/venv/lib/python3.11/site-packages project=$1/home/user/project
    /usr/bin/python3.11 -m venv --without-pip "$1/opt/venv"
    uv pip install --quiet --link-mode=copy --python /usr/bin/python3.11 --target "$1/$site_packages" \
        --python-platform "$MACHINE-manylinux_2_36" --reinstall-package pytest-sandbox \
        "$REPOSITORY" pytest-timeout
    compile_bytecode "$1" $site_packages
    mkdir -p "$project"
    tar -C "$REPOSITORY" --exclude=__pycache__ -c .ci conftest.py fixtures/{demo,kernel} pyproject.toml tests |
        tar -C "$project" -x
    chown -R 1000:1000 "$1/home/user"
}

# write_init PATH COMMAND...: writes the virtual machine's first process.
write_init() {
    cat >"$1" <<END
#!/bin/bash
export PATH=/opt/venv/bin:/usr/sbin:/usr/bin LANG=C.UTF-8
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts /dev/shm
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
hostname localhost
ip link set lo up
cd /home/user/project
uname -srm
set -o pipefail
echo 1 >/proc/sys/kernel/yama/ptrace_scope &&
    setpriv --reuid=1000 --regid=1000 --clear-groups env HOME=/home/user USER=user \
        $(printf '%q ' "${@:2}") </dev/null 2>&1 | cat
echo "guest exit status: \$?"
echo o >/proc/sysrq-trigger
sleep 60
END
    chmod +x "$1"
}

mkdir -p "$CI_CACHE"
{
    flock 9 # concurrent runs share apt and the cache
    install_packages e2fsprogs kmod python3-venv "$QEMU_PACKAGE"
    build_base_system
    download_kernel
} 9>"$CI_CACHE/kernels.lock"

WORK_DIRECTORY=$(mktemp -d)
trap 'rm -rf "$WORK_DIRECTORY"' EXIT
cd "$WORK_DIRECTORY"
cp -a "$CACHE/root" root
cp -a "$CACHE/$VERSION/lib/modules" root/usr/lib/
install_project "$PWD/root"
write_init root/init "$@"
mke2fs -q -t ext4 -d root disk.img 4G >/dev/null

# The cloud kernels have NVMe and ext4 built in, so they need no initramfs.
timeout --foreground $TIMEOUT_SECONDS "qemu-system-$MACHINE" "${QEMU_OPTIONS[@]}" -accel tcg -m 2048 \
    -nic none -nodefaults -display none -serial stdio -no-reboot -kernel "$CACHE/$VERSION"/boot/vmlinuz-* \
    -drive file=disk.img,if=none,id=disk,format=raw,cache=unsafe -device nvme,drive=disk,serial=1 \
    -append "root=/dev/nvme0n1 rootwait rw console=$CONSOLE quiet panic=-1 mitigations=off init=/init" \
    </dev/null | tee console.log
grep -q '^guest exit status: 0\s*$' console.log
