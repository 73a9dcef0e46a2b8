#!/usr/bin/env bash
# A real Podman for the tests, with no registry and no route out. As root on Debian:
#
#   .ci/podman.sh run KIND COMMAND...        start it, run the command, stop it
#   eval "$(.ci/podman.sh start KIND)"       or keep it running, until
#   .ci/podman.sh stop
#
# KIND is 4 (Debian's), 5 (conda-forge's), or 4-rootless or 5-rootless, which run as `nobody`.
set -euo pipefail
SELF=$(realpath "$0")
. "$(dirname "$SELF")/common.sh"
STATE=${PODMAN_STATE:-/tmp/pytest-sandbox-podman} # short: it holds Unix sockets
PROGRAMS=$CI_CACHE/podman-5.8
KIND=${2:-}

install() {
    case $KIND in
    4 | 5 | 4-rootless | 5-rootless) ;;
    *) exit_with_usage ;;
    esac
    install_packages podman runc containernetworking-plugins iproute2 iptables slirp4netns uidmap
    [ "${KIND%-*}" = 4 ] || install_conda_packages "$PROGRAMS" podman=5.8
    build_rootfs
}

start() {
    stop
    install
    mkdir "$STATE"
    start_isolated "$STATE/pid" "$SELF" serve "$KIND" >"$STATE/log" 2>&1
    wait_until test -e "$STATE/ready" -o ! -e "/proc/$(cat "$STATE/pid")"
    [ -e "$STATE/ready" ] || { tail -n 20 "$STATE/log" && false; }
}

stop() {
    stop_isolated "$STATE/pid"
    rm -rf "$STATE"
}

print_variables() {
    printf 'export %s=%q\n' DOCKER_HOST "unix://$STATE/podman/podman.sock" \
        PYTEST_SANDBOX_TEST_IMAGE "$TEST_IMAGE"
    # Such an engine has no cgroup of its own here, and cannot enter root's test directories.
    [ "${KIND#*-}" != rootless ] || echo 'export PYTEST_SANDBOX_TEST_DECLINES="memory write"'
}

# The first process of the engine's namespaces.
serve() {
    cd "$STATE"
    ip link set lo up
    for directory in /run /var/lib /dev/shm; do mount -t tmpfs tmpfs $directory; done
    mkdir podman programs
    cat >containers.conf <<END
[containers]
default_ulimits = []
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
[network]
network_config_dir = "$STATE/networks"
END
    local podman=(env HOME="$STATE" XDG_RUNTIME_DIR="$STATE" CONTAINERS_CONF="$STATE/containers.conf")
    if [ "${KIND%-*}" = 5 ]; then
        mount --bind "$PROGRAMS" programs # where any user can reach them
        podman+=(PATH="$STATE/programs/bin:$PATH" CONTAINERS_HELPER_BINARY_DIR="$STATE/programs/lib/podman")
        printf '%s\n' 'default_rootless_network_cmd = "slirp4netns"' 'firewall_driver = "none"' >>containers.conf
    fi
    if [ "${KIND#*-}" = rootless ]; then
        echo nobody:100000:65536 >ids
        mount --bind ids /etc/subuid
        mount --bind ids /etc/subgid
        chown nobody . podman
        podman=(setpriv --reuid=nobody --regid=nogroup --clear-groups "${podman[@]}")
    fi
    podman+=(podman --root "$STATE/images" --runroot "$STATE/run" --storage-driver overlay)
    "${podman[@]}" import --change "ENV=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" \
        - "docker.io/$TEST_IMAGE" <"$ROOTFS"
    "${podman[@]}" system service --time=0 "unix://$STATE/podman/podman.sock" &
    wait_until test -S podman/podman.sock
    touch ready
    wait
}

dispatch_command 1 "$@"
