#!/usr/bin/env bash
# A real one-node Kubernetes for the tests, with no registry and no route out. As root on Debian:
#
#   .ci/kubernetes.sh run COMMAND...      start it, run the command, stop it
#   eval "$(.ci/kubernetes.sh start)"     or keep it running, until
#   .ci/kubernetes.sh stop
#
# Like many clusters it ignores NetworkPolicy. Its namespace `tests` enforces the `restricted` level.
set -euo pipefail
SELF=$(realpath "$0")
. "$(dirname "$SELF")/common.sh"
STATE=${KUBERNETES_STATE:-/tmp/pytest-sandbox-cluster} # short: it holds Unix sockets
PROGRAMS=$CI_CACHE/kubernetes-1.34
PORT=${KUBERNETES_LOCAL_PORT:-16443}
export PATH=$PATH:$PROGRAMS/bin KUBECONFIG=$STATE/kubeconfig

install() {
    install_packages containerd containernetworking-plugins iproute2 iptables openssl socat
    install_conda_packages "$PROGRAMS" kubernetes-{server,node,client}=1.34 etcd
    build_rootfs
}

start() {
    stop
    install
    mkdir -m 700 "$STATE"
    cd "$STATE"
    write_configuration
    start_isolated cluster.pid "$SELF" serve >cluster.log 2>&1
    # The only way in: a port on this machine's loopback that leads to the API server.
    setsid socat "TCP-LISTEN:$PORT,bind=127.0.0.1,fork,reuseaddr,nodelay,backlog=256" \
        "UNIX:$STATE/api.sock" </dev/null >socat.log 2>&1 &
    echo $! >socat.pid
    wait_until test -e ready || { tail -n 15 ./*.log && false; }
}

stop() {
    stop_isolated "$STATE/cluster.pid"
    if pid=$(cat "$STATE/socat.pid" 2>/dev/null) && grep -qsx socat "/proc/$pid/comm"; then
        kill -- "-$pid"
    fi
    rm -rf "$STATE"
}

print_variables() {
    printf 'export %s=%q\n' KUBECONFIG "$KUBECONFIG" KUBERNETES_STATE "$STATE" PATH "$PATH" \
        PYTEST_SANDBOX_TEST_NAMESPACE tests PYTEST_SANDBOX_TEST_IMAGE "$TEST_IMAGE"
}

write_configuration() {
    openssl genrsa -out accounts.key 2048 2>/dev/null
    openssl req -x509 -newkey rsa:2048 -nodes -keyout api.key -out api.crt -days 2 -subj /CN=api \
        -addext subjectAltName=IP:127.0.0.1,IP:10.99.0.1,IP:10.99.2.1 2>/dev/null
    token=$(openssl rand -hex 16)
    echo "$token,admin,1,system:masters" >tokens.csv
    cat >kubeconfig <<END
apiVersion: v1
kind: Config
clusters: [{name: local, cluster: {server: "https://127.0.0.1:$PORT", certificate-authority: $STATE/api.crt}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: local, context: {cluster: local, user: admin}}]
current-context: local
END
    cat >containerd.toml <<END
version = 2
root = "$STATE/containerd"
state = "/run/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/local/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$STATE/cni"}
END
    mkdir cni
    cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "isGateway": true,
 "ipam": {"type": "host-local", "dataDir": "$STATE/ipam", "subnet": "10.99.1.0/24"}}]}
END
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {webhook: {enabled: false}, anonymous: {enabled: true}}
authorization: {mode: AlwaysAllow}
cgroupsPerQOS: false
enforceNodeAllocatable: []
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
failCgroupV1: false
failSwapOn: false
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
oomScoreAdj: 0
podLogsDir: $STATE/pod-logs
resolvConf: ""
END
}

# The test image and the one that holds a pod's namespaces, in the format of `docker save`.
write_image_archive() {
    local layer config
    layer=$(openssl dgst -sha256 -r "$ROOTFS" | cut -c-64)
    config='{"os": "linux", "architecture": "%s", "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]},
        "config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"], "Entrypoint": [%s]}}'
    printf "$config" "$(dpkg --print-architecture)" "$layer" '' >test.json
    printf "$config" "$(dpkg --print-architecture)" "$layer" '"sleep", "infinity"' >pause.json
    ln -s "$ROOTFS" layer.tar
    cat >manifest.json <<END
[{"Config": "test.json", "RepoTags": ["$TEST_IMAGE"], "Layers": ["layer.tar"]},
 {"Config": "pause.json", "RepoTags": ["local/pause:1"], "Layers": ["layer.tar"]}]
END
    tar --dereference -c manifest.json test.json pause.json layer.tar
}

# The first process of the cluster's namespaces.
serve() {
    mount --make-rshared /
    mount -t tmpfs tmpfs /run
    ip link set lo up
    ip address add 10.99.0.1/32 dev lo
    # The kubelet would change these for the whole machine, so it is shown copies.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${setting#*=}" >"/run/${setting##*/}"
        [ ! -e "/proc/sys/${setting%=*}" ] || mount --bind "/run/${setting##*/}" "/proc/sys/${setting%=*}"
    done
    socat UNIX-LISTEN:api.sock,fork,backlog=256 "TCP:127.0.0.1:$PORT,nodelay" 2>/dev/null &
    containerd --config containerd.toml >containerd.log 2>&1 &
    etcd --data-dir etcd --unsafe-no-fsync >etcd.log 2>&1 &
    # A test restarts it by writing to this pipe.
    mkfifo restart-api
    while true; do
        kube-apiserver --etcd-servers=http://127.0.0.1:2379 --secure-port="$PORT" \
            --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv \
            --authorization-mode=RBAC --service-account-issuer=https://kubernetes.default.svc \
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
            --service-cluster-ip-range=10.99.2.0/24 --advertise-address=10.99.0.1 \
            --kubelet-preferred-address-types=InternalIP >>api.log 2>&1 &
        cat restart-api
        kill -9 $!
        wait $! || true
    done &
    wait_until ctr version
    write_image_archive | ctr --namespace k8s.io images import -
    wait_until kubectl get --raw /readyz
    kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
        --root-ca-file=api.crt --service-account-private-key-file=accounts.key \
        --flex-volume-plugin-dir="$STATE/plugins" >controllers.log 2>&1 &
    kube-scheduler --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 >scheduler.log 2>&1 &
    mount -t tmpfs tmpfs /var/log # the kubelet writes to these whatever it is told
    mount -t tmpfs tmpfs /var/lib
    kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --root-dir="$STATE/kubelet" \
        --cert-dir="$STATE/kubelet/pki" --volume-plugin-dir="$STATE/plugins" \
        --node-ip=10.99.0.1 --hostname-override=node >kubelet.log 2>&1 &
    kubectl create namespace tests
    kubectl label namespace tests pod-security.kubernetes.io/enforce=restricted
    wait_until kubectl get serviceaccount default --namespace tests
    wait_until kubectl wait --for=condition=Ready node/node
    wait_until sh -c 'test -z "$(kubectl get node/node -o jsonpath={.spec.taints})"'
    touch ready
    wait
}

dispatch_command 0 "$@"
