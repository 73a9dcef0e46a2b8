# Source this as root on Debian. It gives the tests a real Docker engine and an image, with no
# registry: `start_docker` exports DOCKER_HOST and PYTEST_SANDBOX_TEST_IMAGE, `stop_docker` ends it.

. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

DOCKER_STATE=${DOCKER_STATE:-/tmp/pytest-sandbox-engine} # short: it holds Unix sockets

start_docker() {
    export DOCKER_HOST=unix://$DOCKER_STATE/docker.sock
    export PYTEST_SANDBOX_TEST_IMAGE=$TEST_IMAGE
    mkdir -p "$DOCKER_STATE"
    install_packages docker.io iproute2 && _start_engine && _import_image
}

stop_docker() {
    local pid
    pid=$(cat "$DOCKER_STATE/pid" 2>/dev/null) || return 0
    kill "$pid" 2>/dev/null || return 0
    wait_until test ! -e "$DOCKER_STATE/pid"
}

_start_engine() {
    docker version >/dev/null 2>&1 && return
    # In a network namespace of its own, neither the engine nor a container can reach anything.
    setsid unshare --net sh -c 'ip link set lo up && exec dockerd "$@"' sh \
        --data-root "$DOCKER_STATE/data" --exec-root "$DOCKER_STATE/exec" \
        --pidfile "$DOCKER_STATE/pid" --host "$DOCKER_HOST" --iptables=false --ip-masq=false \
        </dev/null >"$DOCKER_STATE/log" 2>&1 &
    wait_until docker version && return
    echo "the Docker engine did not start:" >&2
    tail -n 20 "$DOCKER_STATE/log" >&2
    return 1
}

_import_image() {
    docker image inspect "$PYTEST_SANDBOX_TEST_IMAGE" >/dev/null 2>&1 && return
    build_rootfs && docker import "$ROOTFS" "$PYTEST_SANDBOX_TEST_IMAGE" >/dev/null
}
