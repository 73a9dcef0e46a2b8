# Functions shared by the scripts that start engines and clusters. They need root on Debian.

CI_CACHE=${CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pytest-sandbox-ci}
ROOTFS=$CI_CACHE/bookworm-python.tar
TEST_IMAGE=local/debian-python:3.11

install_packages() {
    [ "$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>&1 | sort -u)" = installed ] && return
    apt-get update -qq &&
        DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
            -o Dpkg::Options::=--force-unsafe-io "$@" >/dev/null
}

# install_conda_packages PREFIX PACKAGE...
install_conda_packages() {
    [ -e "$1/complete" ] && return
    command -v micromamba >/dev/null || {
        echo "micromamba is needed on PATH, to install from conda-forge: ${*:2}" >&2
        return 1
    }
    rm -rf "$1"
    micromamba create --quiet --yes --prefix "$1" --channel conda-forge "${@:2}" && touch "$1/complete"
}

# Makes $ROOTFS: the files of a bare Debian with Python, for an image that needs no registry.
build_rootfs() {
    [ -s "$ROOTFS" ] && return
    local tree=$CI_CACHE/rootfs
    mkdir -p "$CI_CACHE" && rm -rf "$tree" && install_packages debootstrap &&
        debootstrap --variant=minbase --include=python3,python3-venv,python3-pip \
            bookworm "$tree" >"$CI_CACHE/debootstrap.log" &&
        tar -C "$tree" --exclude='./var/cache/apt/archives/*.deb' -cf "$ROOTFS.part" . &&
        mv "$ROOTFS.part" "$ROOTFS" && rm -rf "$tree"
}

# wait_until COMMAND...: polls the command until it succeeds, with a timeout of two minutes.
wait_until() {
    local deadline=$((SECONDS + 120))
    until "$@" >/dev/null 2>&1; do
        [ $SECONDS -lt $deadline ] || { echo "timed out after 120 s waiting for: $*" >&2 && return 1; }
        sleep 0.2
    done
}

# start_isolated PID-FILE COMMAND...: runs the command in the background, in namespaces with no
# route out. `stop_isolated PID-FILE` ends all of its processes and mounts.
start_isolated() {
    setsid unshare --net --mount --pid --fork --kill-child --mount-proc "${@:2}" </dev/null &
    echo $! >"$1"
}

stop_isolated() {
    local pid init_pid
    pid=$(cat "$1" 2>/dev/null) || return 0
    # `unshare` waits for the namespace's first process, which waits for every other.
    if init_pid=$(cat "/proc/$pid/task/$pid/children" 2>/dev/null) && grep -qx unshare "/proc/$pid/comm"; then
        kill -9 $init_pid
        wait_until test ! -e "/proc/${init_pid% }"
    fi
    rm -f "$1"
}

exit_with_usage() {
    sed -n '2,8s/^# \?//p' "$SELF" >&2
    exit 2
}

# dispatch_command COUNT ARGUMENT...: the command line of a script that defines install, start,
# stop, serve and print_variables. In `run`, COUNT arguments come before the command.
dispatch_command() {
    case ${2:-} in
    install | stop | serve) "$2" ;;
    start)
        start >&2
        print_variables
        ;;
    run)
        trap stop EXIT
        (start >&2)
        eval "$(print_variables)"
        "${@:$1+3}"
        ;;
    *) exit_with_usage ;;
    esac
}
